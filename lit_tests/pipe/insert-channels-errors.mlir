// RUN: not attnc-opt %s --split-input-file --insert-channels 2>&1 | FileCheck %s

!half = tensor<64x64xf16>

// CHECK:       error: table is loaded and used in one role
// CHECK-NEXT:  help: give loads their own
func.func @own_load(%at: i32) {
  "pipe.role"() ({
    %x = "tile.load"(%at, %at, %at, %at, %at) {array = "table", depth = 64} : (i32, i32, i32, i32, i32) -> !half
    gpu.yield %x : !half
  }) {name = "all", first_warp = 0, warps = 4} : () -> ()
  return
}

// -----

!half = tensor<64x64xf16>

// CHECK:       error: data cannot be in tensor memory: the target has none
// CHECK-NEXT:  help: use smem
module attributes {
  attn.target = {mma = "wgmma"},
  attn.schedule = {rings = [{steps = ["data"], depth = 1, space = "tmem"}]}
} {
  func.func @no_tmem(%x: !half) {
    "pipe.role"() ({
      "pipe.send"(%x) {link = "data"} : (!half) -> ()
      gpu.yield
    }) {name = "maker", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>

// CHECK:       error: a dot into tensor memory can only add to another dot
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @adds_to_registers(%a: !half, %x: !half) {
    "pipe.role"() ({
      %bias = arith.extf %x : !half to !sum
      %product = "tile.dot"(%a, %a, %bias) : (!half, !half, !sum) -> !sum
      "pipe.send"(%product) {link = "product"} : (!sum) -> ()
      gpu.yield
    }) {name = "mma", first_warp = 0, warps = 1} : () -> ()
    return
  }
}
