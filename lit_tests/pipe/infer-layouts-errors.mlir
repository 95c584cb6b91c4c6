// RUN: not attnc-opt %s --split-input-file --infer-layouts 2>&1 | FileCheck %s

!slot = memref<128x32xf32, {channel = "t", space = "tmem"}>
!tile = tensor<128x32xf32>

// CHECK:       error: reader has 4 warps from warp 2, and 128 rows in tensor memory
// CHECK-NEXT:  help: a warp reaches only its quarter of the lanes, so use one warpgroup and 128 rows
func.func @misaligned(%slot: !slot) {
  "pipe.role"() ({
    %x = "pipe.read"(%slot) : (!slot) -> !tile
    gpu.yield
  }) {name = "reader", first_warp = 2, warps = 4} : () -> ()
  return
}

// -----

!slot = memref<128x32xf32, {channel = "t", space = "tmem"}>
!tile = tensor<128x32xf32>

// CHECK:       error: reader has 8 warps from warp 0, and 128 rows in tensor memory
func.func @two_warpgroups(%slot: !slot) {
  "pipe.role"() ({
    %x = "pipe.read"(%slot) : (!slot) -> !tile
    gpu.yield
  }) {name = "reader", first_warp = 0, warps = 8} : () -> ()
  return
}

// -----

!odd = tensor<1x48xi32>

// CHECK:       error: a 1x48 tile does not divide among the 2 warps of counter
// CHECK-NEXT:  help: change the tile's size or the role's warps
func.func @uneven() {
  "pipe.role"() ({
    %x = "tile.iota"() : () -> !odd
    gpu.yield
  }) {name = "counter", first_warp = 0, warps = 2} : () -> ()
  return
}
