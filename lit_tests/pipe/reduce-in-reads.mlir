// RUN: attnc-opt %s --split-input-file --reduce-in-reads | FileCheck %s

!slot = memref<64x64xf32, {channel = "s", space = "tmem"}>
!tile = tensor<64x64xf32>
!rows = tensor<64x1xf32>

module attributes {attn.target = {instructions = ["tcgen05.ld.red"]}} {
  // Two threads share each of 64 rows. They meet after the branch.
  // CHECK-LABEL: @masked
  // CHECK:       %[[READ:.*]] = "pipe.read"({{.*}}finds_maximum = true
  // CHECK:       %[[MASKED:.*]] = scf.if %[[PARTIAL:.*]] ->
  // CHECK:       %[[QUICK:.*]] = "tile.reduce"(%[[READ]]) {{.*}} -> tensor<64x2xf32>
  // CHECK:       %[[OWN:.*]] = scf.if %[[PARTIAL]] ->
  // CHECK-NEXT:  "tile.reduce"(%[[MASKED]])
  // CHECK:       scf.yield %[[QUICK]]
  // CHECK:       "tile.reduce"(%[[OWN]]) {{.*}} -> tensor<64x1xf32>
  func.func @masked(%slot: !slot, %partial: i1) -> !rows {
    %read = "pipe.read"(%slot) : (!slot) -> !tile
    %masked = scf.if %partial -> !tile {
      %changed = arith.negf %read : !tile
      scf.yield %changed : !tile
    } else {
      scf.yield %read : !tile
    }
    %peak = "tile.reduce"(%masked) {kind = "max"} : (!tile) -> !rows
    return %peak : !rows
  }

  // CHECK-LABEL: @other_reductions
  // CHECK-NOT:   finds_maximum = true
  func.func @other_reductions(%slot: !slot) -> (!rows, !rows) {
    %read = "pipe.read"(%slot) : (!slot) -> !tile
    %sum = "tile.reduce"(%read) {kind = "sum"} : (!tile) -> !rows
    %changed = arith.negf %read : !tile
    %peak = "tile.reduce"(%changed) {kind = "max"} : (!tile) -> !rows
    return %sum, %peak : !rows, !rows
  }
}

// -----

// CHECK-LABEL: @other_target
// CHECK-NOT:   finds_maximum = true
func.func @other_target(%slot: memref<128x64xf32, {channel = "s", space = "tmem"}>) -> tensor<128x1xf32> {
  %read = "pipe.read"(%slot) : (memref<128x64xf32, {channel = "s", space = "tmem"}>) -> tensor<128x64xf32>
  %peak = "tile.reduce"(%read) {kind = "max"} : (tensor<128x64xf32>) -> tensor<128x1xf32>
  return %peak : tensor<128x1xf32>
}
