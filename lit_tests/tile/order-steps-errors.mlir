// RUN: not attnc-opt %s --split-input-file --order-steps 2>&1 | FileCheck %s

// CHECK:       error: the step use runs before make, whose result it needs
// CHECK-NEXT:  help: list it later in its role, or make it lag
module attributes {attn.schedule = {roles = [{name = "all", steps = ["use", "make"]}]}} {
  func.func @listed_too_early(%n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c0) -> (i32) : i32 {
      %square = arith.muli %i, %i {step = "make"} : i32
      %new = arith.addi %old, %square {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }
}

// -----

// CHECK:       error: the step use runs before make, whose result it needs
module attributes {attn.schedule = {roles = [{name = "all", steps = ["make", "use"]}], lagging = ["make"]}} {
  func.func @source_lags(%n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c0) -> (i32) : i32 {
      %square = arith.muli %i, %i {step = "make"} : i32
      %new = arith.addi %old, %square {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }
}

// -----

// CHECK:       error: no role runs the step 'use'
// CHECK-NEXT:  help: add it to a role's steps
module attributes {attn.schedule = {roles = [{name = "all", steps = ["make"]}]}} {
  func.func @unlisted(%n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c0) -> (i32) : i32 {
      %square = arith.muli %i, %i {step = "make"} : i32
      %new = arith.addi %old, %square {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }
}
