// RUN: not attnc-opt %s --classify-tiles 2>&1 | FileCheck %s

// CHECK:       error: a key loop must be inside a tile.work
func.func @no_work(%n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %i = %c0 to %n step %c1 : i32 {
  } {tile.stream = {rows = 64, masked = false}}
  return
}
