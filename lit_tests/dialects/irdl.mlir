// RUN: not attnc-opt %s --split-input-file 2>&1 | FileCheck %s
// What MLIR rejects by itself, from the ops' declarations.

!half = tensor<64x64xf16>

// CHECK:       expected base type 'builtin.memref' but got 'builtin.tensor'
func.func @tile_for_slot(%x: !half) {
  "pipe.release"(%x) : (!half) -> ()
  return
}

// -----

!sum = tensor<64x64xf32>

// CHECK:       expected base type 'builtin.tensor' but got 'builtin.f32'
func.func @scalar_for_tile(%x: !sum) {
  %y = "tile.exp2"(%x) : (!sum) -> f32
  return
}

// -----

// CHECK:       expected base type 'builtin.integer' but got 'builtin.f32'
func.func @float_for_integer(%x: f32) {
  %y = "tile.sequence"(%x) {axis = "query", field = "length"} : (f32) -> i32
  return
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// CHECK:       op expects exactly 1 operands, but got 2
func.func @extra_operand(%slot: !slot) {
  "pipe.commit"(%slot, %slot) : (!slot, !slot) -> ()
  return
}

// -----

// CHECK:       attribute "link" is expected but not provided
func.func @missing_attribute(%x: i32) {
  "pipe.send"(%x) : (i32) -> ()
  return
}

// -----

// CHECK:       unexpected number of regions: expected 1 but got 0
func.func @missing_region() {
  "pipe.role"() {name = "idle", first_warp = 0, warps = 1} : () -> ()
  return
}

// -----

!half = tensor<64x64xf16>

// CHECK:       unregistered operation 'tile.shuffle'
func.func @unknown_op(%x: !half) {
  %y = "tile.shuffle"(%x) : (!half) -> !half
  return
}
