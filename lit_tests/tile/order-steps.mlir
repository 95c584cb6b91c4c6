// RUN: attnc-opt %s --order-steps | FileCheck %s

// Steps follow the role's list, the lagging one last. The constant opens the first step that needs it.
// CHECK-LABEL: @reorder
// CHECK:       scf.for
// CHECK-NEXT:  arith.muli {{.*}}step = "second"
// CHECK-NEXT:  %[[SEVEN:[^ ]+]] = arith.constant {step = "third"} 7
// CHECK-NEXT:  arith.subi %{{[^ ,)]+}}, %[[SEVEN]] {step = "third"}
// CHECK-NEXT:  arith.addi %{{[^ ,)]+}}, %[[SEVEN]] {step = "first"}
// CHECK-NEXT:  scf.yield
module attributes {
  attn.schedule = {roles = [{name = "all", steps = ["first", "second", "third"]}], lagging = ["first"]}
} {
  func.func @reorder(%n: i32) -> (i32, i32, i32) {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %x, %y, %z = scf.for %i = %c0 to %n step %c1 iter_args(%a = %c0, %b = %c0, %c = %c0) -> (i32, i32, i32) : i32 {
      %c7 = arith.constant 7 : i32
      %sum = arith.addi %a, %c7 {step = "first"} : i32
      %difference = arith.subi %c, %c7 {step = "third"} : i32
      %product = arith.muli %b, %i {step = "second"} : i32
      scf.yield %sum, %product, %difference : i32, i32, i32
    } {tile.stream = {rows = 64, masked = false}}
    return %x, %y, %z : i32, i32, i32
  }
}
