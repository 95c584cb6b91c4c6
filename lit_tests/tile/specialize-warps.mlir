// RUN: attnc-opt %s --specialize-warps | FileCheck %s

!row = tensor<1x64xi32>

// Each role gets the loop and the ops without a step. Only the role that needs the sum carries it.
// CHECK-LABEL: @loop
// CHECK-NEXT:  "pipe.role"(
// CHECK:       %[[N:[^ ]+]] = "tile.argument"() {formula = "n"}
// CHECK:       scf.for %[[I:[^ ,:)]+]] = %{{[^ ,)]+}} to %[[N]]
// CHECK:       %[[MADE:[^ ]+]] = "tile.broadcast"(%[[I]]) {step = "make"}
// CHECK-NEXT:  "pipe.send"(%[[MADE]]) {link = "make"
// CHECK-NOT:   "tile.store"
// CHECK:       {first_warp = 0 : i64, name = "maker", registers = 40 : i64, warps = 1 : i64}
// CHECK-NEXT:  "pipe.role"(
// CHECK:       %[[N:[^ ]+]] = "tile.argument"() {formula = "n"}
// CHECK:       %[[SUM:[^ ]+]] = scf.for %{{[^ ,)]+}} = %{{[^ ,)]+}} to %[[N]] {{.*}} iter_args(%[[OLD:[^ ,:)]+]] =
// CHECK-NEXT:  %[[GOT:[^ ]+]] = "pipe.receive"() {link = "make"}
// CHECK-NEXT:  arith.addi %[[OLD]], %[[GOT]]
// CHECK:       "tile.store"(%[[SUM]],
// CHECK:       {first_warp = 1 : i64, name = "user", warps = 4 : i64}
// CHECK-NEXT:  return
module attributes {
  attn.schedule = {
    roles = [{name = "maker", warps = 1, registers = 40, steps = ["make"]},
             {name = "user", warps = 4, steps = ["use"]}]}
} {
  func.func @loop() {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %true = arith.constant true
    %n = "tile.argument"() {formula = "n"} : () -> i32
    %first = "tile.iota"() : () -> !row
    %sum = scf.for %i = %c0 to %n step %c1 iter_args(%old = %first) -> (!row) : i32 {
      %made = "tile.broadcast"(%i) {step = "make"} : (i32) -> !row
      %new = arith.addi %old, %made {step = "use.0"} : !row
      scf.yield %new : !row
    }
    "tile.store"(%sum, %true, %c0) {array = "out", step = "use.1"} : (!row, i1, i32) -> ()
    return
  }

  // Scalars of one block travel together as i32, and get their types back.
  // CHECK-LABEL: @scalars
  // CHECK:       %[[X:[^ ]+]] = "tile.argument"() {formula = "x"
  // CHECK:       %[[FLAG:[^ ]+]] = "tile.argument"() {formula = "flag"
  // CHECK:       %[[BITS:[^ ]+]] = arith.bitcast %[[X]]
  // CHECK:       %[[WIDE:[^ ]+]] = arith.extui %[[FLAG]]
  // CHECK:       "pipe.send"(%[[BITS]], %[[WIDE]]) {link = "make"
  // CHECK:       name = "maker"
  // CHECK:       %[[GOT:[^ ,:)]+]]:2 = "pipe.receive"() {link = "make"}
  // CHECK:       %[[X:[^ ]+]] = arith.bitcast %[[GOT]]#0 : i32 to f32
  // CHECK:       %[[FLAG:[^ ]+]] = arith.cmpi ne, %[[GOT]]#1,
  // CHECK:       "tile.store"(%[[X]], %[[FLAG]])
  func.func @scalars() {
    %x = "tile.argument"() {formula = "x", step = "make"} : () -> f32
    %flag = "tile.argument"() {formula = "flag", step = "make"} : () -> i1
    "tile.store"(%x, %flag) {array = "out", step = "use"} : (f32, i1) -> ()
    return
  }
}
