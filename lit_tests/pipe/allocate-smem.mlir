// RUN: attnc-opt %s --infer-layouts --allocate-smem | FileCheck %s

!scalars = memref<1x3xi32, {channel = "scalars", space = "smem"}>
!small = memref<8x64xf16, {channel = "tiles", space = "smem"}>
!large = memref<16x64xf16, {channel = "tiles", space = "smem"}>
!folded = memref<64x64xf32, {channel = "sums", space = "tmem"}>
!tile = tensor<64x64xf32>
!per_row = tensor<64x1xf32>

// Swizzled tiles come first, with room for their ring's largest. Then come the other rings, then 16 bytes of
// barriers for each slot.
// CHECK-LABEL: @rings
// CHECK-SAME:  smem_bytes = 4256
// CHECK-NEXT:  barriers = 4160 : i64, depth = 4 : i64, name = "scalars", offset = 4096 : i64, space = "smem", stride = 16
// CHECK-NEXT:  barriers = 4224 : i64, depth = 2 : i64, name = "tiles", offset = 0 : i64, space = "smem", stride = 2048
module attributes {attn.target = {smem_bytes = 4256}} {
  func.func @rings() {
    "pipe.channel"() {name = "scalars", space = "smem", depth = 4} : () -> ()
    "pipe.channel"() {name = "tiles", space = "smem", depth = 2} : () -> ()
    %scalars = "pipe.acquire"() : () -> !scalars
    %small = "pipe.acquire"() : () -> !small
    %large = "pipe.acquire"() : () -> !large
    return
  }

  // Rows that span warps exchange a word for each thread. Tensor memory needs barriers and a place for its address.
  // CHECK-LABEL: @exchange
  // CHECK-SAME:  smem_bytes = 544 : i64, tmem_address = 528
  // CHECK-NEXT:  {barriers = 512 : i64, depth = 1 : i64, name = "sums", space = "tmem"}
  // CHECK:       exchange = {barrier = 15 : i64, offset = 0 : i64}
  func.func @exchange() attributes {tmem_columns = 32} {
    "pipe.channel"() {name = "sums", space = "tmem", depth = 1} : () -> ()
    "pipe.role"() ({
      %slot = "pipe.wait"() : () -> !folded
      %x = "pipe.read"(%slot) : (!folded) -> !tile
      %total = "tile.reduce"(%x) {kind = "sum"} : (!tile) -> !per_row
      gpu.yield
    }) {name = "adder", first_warp = 0, warps = 4} : () -> ()
    return
  }
}
