// RUN: not attnc-opt %s --split-input-file --specialize-warps 2>&1 | FileCheck %s

// CHECK:       error: tile.claim has an effect but no step, so no role would run it
module attributes {
  attn.schedule = {
    roles = [{name = "maker", warps = 1, registers = 40, steps = ["make"]},
             {name = "user", warps = 4, steps = ["use"]}]}
} {
  func.func @no_step() {
    %x = "tile.claim"() {array = "counter"} : () -> i32
    return
  }
}

// -----

// CHECK:       error: no role runs the step 'user'
// CHECK-NEXT:  help: add it to a role's steps
module attributes {
  attn.schedule = {
    roles = [{name = "maker", warps = 1, registers = 40, steps = ["make"]},
             {name = "user", warps = 4, steps = ["use"]}]}
} {
  func.func @unknown_step() {
    %x = "tile.claim"() {array = "counter", step = "user"} : () -> i32
    return
  }
}

// -----

// CHECK:       error: a value of type i64 cannot cross from one role to another
module attributes {
  attn.schedule = {
    roles = [{name = "maker", warps = 1, registers = 40, steps = ["make"]},
             {name = "user", warps = 4, steps = ["use"]}]}
} {
  func.func @wide_scalar() {
    %true = arith.constant true
    %x = "tile.argument"() {formula = "x", step = "make"} : () -> i64
    "tile.store"(%x, %true) {array = "out", step = "use"} : (i64, i1) -> ()
    return
  }
}
