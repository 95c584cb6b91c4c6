// RUN: attnc-opt %s --infer-layouts | FileCheck %s
// A digit [size, rows, columns] says how far one count of that part of the index moves.

!a = memref<64x64xf16, {channel = "a", space = "smem"}>
!sum = tensor<64x64xf32>
!per_row = tensor<64x1xf32>
!tall = memref<128x32xf32, {channel = "t", space = "tmem"}>
!tall_tile = tensor<128x32xf32>
!folded = memref<64x64xf32, {channel = "t", space = "tmem"}>
!half = tensor<64x64xf16>
!keys = tensor<1x256xi32>
!rows = tensor<128x1xi32>

// An MMA's arrangement spreads through a loop. In a row's sum, the four lanes that shared the row hold copies.
// CHECK-LABEL: @mma
// CHECK:       "tile.broadcast"({{.*}} -> tensor<64x64xf32, [[FRAGMENTS:.*]]>
// CHECK:       scf.for {{.*}} -> (tensor<64x64xf32, [[FRAGMENTS]]>)
// CHECK:       "pipe.wgmma"(
// CHECK-SAME{LITERAL}: -> tensor<64x64xf32, {lanes = [[4, 0, 2], [8, 1, 0]], registers = [[2, 0, 1], [2, 8, 0], [8, 0, 8]], warps = [[4, 16, 0]]}>
// CHECK:       "tile.reduce"(
// CHECK-SAME{LITERAL}: -> tensor<64x1xf32, {lanes = [[4, 0, 0], [8, 1, 0]], registers = [[2, 8, 0]], warps = [[4, 16, 0]]}>
func.func @mma(%a: !a, %n: i32) {
  "pipe.role"() ({
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %zero = arith.constant 0.0 : f32
    %zeros = "tile.broadcast"(%zero) : (f32) -> !sum
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %zeros) -> (!sum) : i32 {
      %new = "pipe.wgmma"(%a, %a, %old) {shape = [64, 64, 16]} : (!a, !a, !sum) -> !sum
      scf.yield %new : !sum
    }
    %total = "tile.reduce"(%r) {kind = "sum"} : (!sum) -> !per_row
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 4} : () -> ()
  return
}

// Tensor memory gives each thread a row. With 64 rows, two warps take each half of the columns.
// CHECK-LABEL: @tensor_memory
// CHECK{LITERAL}: -> tensor<128x32xf32, {lanes = [[32, 1, 0]], registers = [[32, 0, 1]], warps = [[4, 32, 0]]}>
// CHECK{LITERAL}: -> tensor<64x64xf32, {lanes = [[32, 1, 0]], registers = [[32, 0, 1]], warps = [[2, 32, 0], [2, 0, 32]]}>
func.func @tensor_memory(%tall: !tall, %folded: !folded) {
  "pipe.role"() ({
    %x = "pipe.read"(%tall) : (!tall) -> !tall_tile
    %y = "pipe.read"(%folded) : (!folded) -> !sum
    gpu.yield
  }) {name = "reader", first_warp = 4, warps = 4} : () -> ()
  return
}

// With nothing to fix it, a matrix has eight adjacent columns a thread, and a vector goes across the threads.
// CHECK-LABEL: @by_shape
// CHECK{LITERAL}: -> tensor<64x64xf16, {lanes = [[8, 0, 8], [2, 4, 0], [2, 1, 0]], registers = [[8, 0, 1],
// CHECK{LITERAL}: -> tensor<1x256xi32, {lanes = [[32, 0, 1]], registers = [[2, 0, 128]], warps = [[4, 0, 32]]}>
// CHECK{LITERAL}: -> tensor<128x1xi32, {lanes = [[32, 1, 0]], registers = [], warps = [[4, 32, 0]]}>
func.func @by_shape(%a: !a) {
  "pipe.role"() ({
    %matrix = "pipe.read"(%a) : (!a) -> !half
    %columns = "tile.iota"() : () -> !keys
    %rows = "tile.iota"() : () -> !rows
    gpu.yield
  }) {name = "copier", first_warp = 0, warps = 4} : () -> ()
  return
}
