// RUN: not attnc-opt %s --split-input-file --infer-layouts --lower-to-threads 2>&1 | FileCheck %s

!slot = memref<1x1xi32, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.wait must be lowered by an earlier pass
module attributes {attn.target = {name = "sm_90a", mma = "wgmma"}} {
  func.func @channel_left() {
    "pipe.role"() ({
      %slot = "pipe.wait"() : () -> !slot
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

!keys = tensor<1x64xi32>

// CHECK:       error: cannot reduce this across warps
// CHECK-NEXT:  help: give this step's role one warp
module attributes {attn.target = {name = "sm_90a", mma = "wgmma"}} {
  func.func @two_warps() {
    "pipe.role"() ({
      %x = "tile.iota"() : () -> !keys
      %most = "tile.reduce"(%x) {kind = "max"} : (!keys) -> i32
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 2} : () -> ()
    return
  }
}
