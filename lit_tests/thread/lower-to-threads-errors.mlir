// RUN: not attnc-opt %s --split-input-file --infer-layouts --lower-to-threads 2>&1 | FileCheck %s

// CHECK:       error: small shares a warpgroup with a role that has another register budget
// CHECK-NEXT:  help: give them the same budget
module attributes {attn.target = {name = "sm_90a", capability = [9, 0], mma = "wgmma", packed_f32 = false}} {
  func.func @mixed_warpgroup() {
    "pipe.role"() ({
      gpu.yield
    }) {name = "large", first_warp = 0, warps = 2, registers = 128} : () -> ()
    "pipe.role"() ({
      gpu.yield
    }) {name = "small", first_warp = 2, warps = 2, registers = 64} : () -> ()
    return
  }
}

// -----

// CHECK:       error: the roles need 66560 registers; 12 warps are launched with 64512
// CHECK-NEXT:  budgets: large (8 warps x 240), small (1 warps x 40)
// CHECK-NEXT:  help: make the warpgroups' budgets average 168 or less
module attributes {attn.target = {name = "sm_90a", capability = [9, 0], mma = "wgmma", packed_f32 = false}} {
  func.func @too_many_registers() {
    "pipe.role"() ({
      gpu.yield
    }) {name = "large", first_warp = 0, warps = 8, registers = 240} : () -> ()
    "pipe.role"() ({
      gpu.yield
    }) {name = "small", first_warp = 8, warps = 1, registers = 40} : () -> ()
    return
  }
}

// -----

!slot = memref<1x1xi32, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.wait must be lowered by an earlier pass
module attributes {attn.target = {name = "sm_90a", capability = [9, 0], mma = "wgmma", packed_f32 = false}} {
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
module attributes {attn.target = {name = "sm_90a", capability = [9, 0], mma = "wgmma", packed_f32 = false}} {
  func.func @two_warps() {
    "pipe.role"() ({
      %x = "tile.iota"() : () -> !keys
      %most = "tile.reduce"(%x) {kind = "max"} : (!keys) -> i32
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 2} : () -> ()
    return
  }
}
