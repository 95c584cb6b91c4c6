// RUN: not attnc-opt %s --split-input-file --infer-layouts --check-registers 2>&1 | FileCheck %s

// CHECK:       error: small shares a warpgroup with a role that has another register budget
// CHECK-NEXT:  help: give them the same budget
module attributes {attn.target = {name = "sm_90a", mma = "wgmma"}} {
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
module attributes {attn.target = {name = "sm_90a", mma = "wgmma"}} {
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

!a = memref<64x64xf16, {channel = "a", space = "smem"}>
!b = memref<64x256xf16, {channel = "b", space = "smem"}>
!sum = tensor<64x256xf32>

// CHECK:       error: math needs at least 272 registers a thread; it has 255
// CHECK-NEXT:  live together: carried (128), fresh (128)
// CHECK-NEXT:  help: free 17 with fewer key_rows, more column_tiles or more warps{{$}}
func.func @two_accumulators(%a: !a, %b: !b, %n: i32, %zero: f32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "pipe.role"() ({
    %zeros = "tile.broadcast"(%zero) : (f32) -> !sum
    %total = scf.for %i = %c0 to %n step %c1 iter_args(%sum = %zeros) -> (!sum) : i32 {
      %new = "pipe.wgmma"(%a, %b) {shape = [64, 256, 16], step = "fresh"} : (!a, !b) -> !sum
      %next = arith.addf %sum, %new {step = "carried"} : !sum
      scf.yield %next : !sum
    } {tile.stream = {rows = 64, masked = false}}
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 4} : () -> ()
  return
}
