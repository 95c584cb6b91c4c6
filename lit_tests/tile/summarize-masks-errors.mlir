// RUN: not attnc-opt %s --summarize-masks 2>&1 | FileCheck %s

!data = tensor<64x64xf32>
!keep = tensor<64x64xi1>
!key_keep = tensor<1x64xi1>
!per_column = tensor<1x64xi32>

// CHECK:       error: a key loop must be inside a tile.work
func.func @no_work(%x: !data, %fill: f32, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  scf.for %i = %c0 to %n step %c1 : i32 {
    %key = "tile.broadcast"(%i) : (i32) -> !per_column
    %shown = "tile.lookup"(%key) {array = "shown", stored = "bool"} : (!per_column) -> !key_keep
    %keep = "tile.broadcast"(%shown) : (!key_keep) -> !keep
    %y = "tile.mask"(%x, %keep, %fill) : (!data, !keep, f32) -> !data
  } {tile.stream = {rows = 64, masked = true}}
  return
}
