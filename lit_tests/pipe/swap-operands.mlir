// RUN: attnc-opt %s --split-input-file --swap-operands --infer-layouts | FileCheck %s

!q = memref<8x64xf16, {channel = "q", space = "smem"}>
!stored = memref<64x64xf16, {channel = "k", space = "smem"}>
!held = tensor<64x64xf16>
!result = tensor<8x64xf32>

// Keys in registers keep their rows on the instruction's, and the scores have their columns there.
// CHECK-LABEL: @in_registers
// CHECK:       "pipe.read"(
// CHECK-SAME{LITERAL}: lanes = [[4, 0, 2], [8, 1, 0]]
// CHECK:       "pipe.wgmma"({{.*}}shape = [64, 8, 16], swapped = true
// CHECK-SAME{LITERAL}: -> tensor<8x64xf32, {lanes = [[4, 2, 0], [8, 0, 1]], registers = [[2, 1, 0], [2, 0, 8]], warps = [[4, 0, 16]]}>
// Values in registers have adjacent columns in a lane, and so has their sum.
// CHECK:       "pipe.wgmma"(
// CHECK-SAME{LITERAL}: -> tensor<8x64xf32, {lanes = [[4, 2, 0], [8, 0, 2]], registers = [[2, 1, 0], [2, 0, 1]], warps = [[4, 0, 16]]}>
module attributes {attn.target = {mma = "wgmma"}, attn.schedule = {swap_operands = true}} {
  func.func @in_registers(%q: !q, %stored: !stored) {
    "pipe.role"() ({
      %keys = "pipe.read"(%stored) : (!stored) -> !held
      %scores = "tile.dot"(%q, %keys) {transposed = true} : (!q, !held) -> !result
      %values = "pipe.read"(%stored) : (!stored) -> !held
      %sum = "tile.dot"(%q, %values) : (!q, !held) -> !result
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!p = memref<16x128xf16, {channel = "p", space = "smem"}>
!v = memref<128x128xf16, {channel = "v", space = "tmem"}>
!sum = memref<16x128xf32, {channel = "sum", space = "tmem"}>

// CHECK-LABEL: @in_tensor_memory
// CHECK:       "pipe.channel"() {column_run = 2 {{.*}}name = "v"
// CHECK:       "pipe.channel"() {column_run = 2 {{.*}}name = "sum"
// CHECK:       "pipe.tcgen05_mma"({{.*}}shape = [128, 16, 16], swapped = true
module attributes {attn.target = {mma = "tcgen05"}, attn.schedule = {swap_operands = true}} {
  func.func @in_tensor_memory(%p: !p, %v: !v, %sum: !sum, %adds: i1) {
    "pipe.channel"() {name = "v", space = "tmem", depth = 1} : () -> ()
    "pipe.channel"() {name = "sum", space = "tmem", depth = 1} : () -> ()
    "pipe.role"() ({
      "pipe.dot_into"(%p, %v, %sum, %adds) : (!p, !v, !sum, i1) -> ()
      gpu.yield
    }) {name = "mma", first_warp = 0, warps = 1} : () -> ()
    return
  }
}
