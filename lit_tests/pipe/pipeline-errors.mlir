// RUN: not attnc-opt %s --split-input-file --pipeline 2>&1 | FileCheck %s

// CHECK:       error: make needs a lagging step's result for the previous tile
// CHECK-NEXT:  help: make it lag too
module attributes {attn.schedule = {roles = [{name = "all", steps = ["make", "use"]}], lagging = ["use"]}} {
  func.func @feedback(%n: i32) -> i32 {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %c1) -> (i32) : i32 {
      %product = arith.muli %old, %i {step = "make"} : i32
      %new = arith.addi %product, %i {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }
}

// -----

// CHECK:       error: a pipelined loop must count from a constant
module attributes {attn.schedule = {roles = [{name = "all", steps = ["make", "use"]}], lagging = ["use"]}} {
  func.func @unknown_start(%first: i32, %n: i32) -> i32 {
    %c1 = arith.constant 1 : i32
    %r = scf.for %i = %first to %n step %c1 iter_args(%old = %c1) -> (i32) : i32 {
      %square = arith.muli %i, %i {step = "make"} : i32
      %new = arith.addi %old, %square {step = "use"} : i32
      scf.yield %new : i32
    } {tile.stream = {rows = 64, masked = false}}
    return %r : i32
  }
}

// -----

// CHECK: error: a key loop must step by the constant 1
func.func @skips(%n: i32) {
  %c0 = arith.constant 0 : i32
  %c2 = arith.constant 2 : i32
  scf.for %i = %c0 to %n step %c2 : i32 {
  } {tile.stream = {rows = 64, masked = false}}
  return
}
