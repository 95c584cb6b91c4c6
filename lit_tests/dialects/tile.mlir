// RUN: not attnc-opt %s --split-input-file 2>&1 | FileCheck %s
// What the tile ops' verifiers reject.

// CHECK:       error: tile.work: the body takes 3 arguments, or 9 if it is split
func.func @four_arguments() {
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32, %split: i32):
    gpu.yield
  }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
  return
}

// -----

// CHECK:       error: tile.sequence: field must be one of length, rows,
func.func @unknown_field(%batch: i32) {
  %x = "tile.sequence"(%batch) {axis = "key", field = "size"} : (i32) -> i32
  return
}

// -----

!grid = tensor<64x64xi32>

// CHECK:       error: tile.iota: the result must be a vector
func.func @matrix_iota() {
  %x = "tile.iota"() : () -> !grid
  return
}

// -----

!half = tensor<64x64xf16>
!short = tensor<32x64xf16>

// CHECK:       error: tile.broadcast: only extents of 1 can grow
func.func @doubled(%x: !short) {
  %y = "tile.broadcast"(%x) : (!short) -> !half
  return
}

// -----

!half = tensor<64x64xf16>
!narrow = tensor<64x32xf16>

// CHECK:       error: tile.slice: the slice must lie inside its source
func.func @past_the_end(%x: !half) {
  %y = "tile.slice"(%x) {start = 48} : (!half) -> !narrow
  return
}

// -----

!half = tensor<64x64xf16>
!row_keep = tensor<64x1xi1>

// CHECK:       error: tile.store: needs one index a row
func.func @scalar_index(%x: !half, %valid: !row_keep, %at: i32) {
  "tile.store"(%x, %valid, %at) {array = "out"} : (!half, !row_keep, i32) -> ()
  return
}

// -----

!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!short = tensor<32x64xf16>

// CHECK:       error: tile.dot: contracts 64 columns with 32
func.func @inner_extents(%a: !half, %b: !short) {
  %x = "tile.dot"(%a, %b) : (!half, !short) -> !sum
  return
}

// -----

!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!short = tensor<32x64xf16>

// CHECK:       error: tile.dot: the result must be 64x32
func.func @transposed(%a: !half, %b: !short) {
  %x = "tile.dot"(%a, %b) {transposed = true} : (!half, !short) -> !sum
  return
}

// -----

!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>

// CHECK:       error: tile.dot: the result must be 64x128
func.func @pair(%a: !half) {
  %x = "tile.dot"(%a, %a) {ctas = 2} : (!half, !half) -> !sum
  return
}

// -----

!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!brain = tensor<64x64xbf16>

// CHECK:       error: tile.dot: operands must have one element type
func.func @two_types(%a: !half, %b: !brain) {
  %x = "tile.dot"(%a, %b) : (!half, !brain) -> !sum
  return
}

// -----

!sum = tensor<64x64xf32>
!short_keep = tensor<32x64xi1>

// CHECK:       error: tile.mask: needs one condition an element
func.func @short_condition(%x: !sum, %keep: !short_keep, %fill: f32) {
  %y = "tile.mask"(%x, %keep, %fill) : (!sum, !short_keep, f32) -> !sum
  return
}

// -----

!sum = tensor<64x64xf32>
!per_row = tensor<64x1xf32>

// CHECK:       error: tile.reduce: kind must be sum, max or min
func.func @unknown_kind(%x: !sum) {
  %y = "tile.reduce"(%x) {kind = "mean"} : (!sum) -> !per_row
  return
}

// -----

!sum = tensor<64x64xf32>

// CHECK:       error: tile.rescale: needs one factor a row
func.func @matrix_factor(%x: !sum) {
  %y = "tile.rescale"(%x, %x) : (!sum, !sum) -> !sum
  return
}
