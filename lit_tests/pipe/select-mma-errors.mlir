// RUN: not attnc-opt %s --split-input-file --select-mma 2>&1 | FileCheck %s

!a = tensor<128x64xf16>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = tensor<128x64xf32>

// CHECK:       error: product is used in the role that issues it, but its result goes to tensor memory
// CHECK-NEXT:  help: give MMAs a role of one warp
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @own_result(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<64x64xf16>
!b = tensor<64x64xf16>
!sum = tensor<64x64xf32>

// CHECK:       error: product needs its right operand in shared memory
// CHECK-NEXT:  help: produce that in another role
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @right_in_registers(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<64x64xf16>
!b = memref<64x20xf16, {channel = "c", space = "smem"}>
!sum = tensor<64x20xf32>

// CHECK:       error: product has 20 columns
// CHECK-NEXT:  help: use a multiple of 8
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @odd_columns(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<64x24xf16>
!b = memref<24x64xf16, {channel = "c", space = "smem"}>
!sum = tensor<64x64xf32>

// CHECK:       error: product contracts 24 columns
// CHECK-NEXT:  help: use a multiple of 16
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @odd_depth(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<64x64xf32>
!b = memref<64x64xf32, {channel = "c", space = "smem"}>
!sum = tensor<64x64xf32>

// CHECK:       error: product has FP32 operands
// CHECK-NEXT:  help: use mma="mma_sync"
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @fp32(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<64x64xf16>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = tensor<64x64xf32>

// CHECK:       error: product runs in math, which is not whole warpgroups
// CHECK-NEXT:  help: give it 4, 8 or 12 warps, and list it first
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @misaligned(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 1, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<64x64xf16>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = tensor<64x64xf32>

// CHECK:       error: product has 64 rows for 8 warps
// CHECK-NEXT:  help: use a multiple of 128
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @few_rows(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 8} : () -> ()
    return
  }
}

// -----

!a = tensor<64x64xf16>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = tensor<64x64xf32>

// CHECK:       error: product has 64 rows for 3 warps
// CHECK-NEXT:  help: use a multiple of 48
module attributes {attn.target = {mma = "mma_sync"}} {
  func.func @few_rows_a_warp(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "tile.dot"(%a, %b) {step = "product"} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 3} : () -> ()
    return
  }
}

// -----

!a = memref<128x64xf16, {channel = "c", space = "smem"}>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = memref<128x64xf32, {channel = "c", space = "tmem"}>

// CHECK:       error: product runs in math, which has 4 warps
// CHECK-NEXT:  help: give MMAs a role of one warp
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @many_issuers(%a: !a, %b: !b, %sum: !sum, %adds: i1) {
    "pipe.role"() ({
      "pipe.dot_into"(%a, %b, %sum, %adds) {step = "product"} : (!a, !b, !sum, i1) -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = memref<64x64xf16, {channel = "c", space = "smem"}>
!b = memref<64x96xf16, {channel = "c", space = "smem"}>
!sum = memref<64x96xf32, {channel = "c", space = "tmem"}>

// CHECK:       error: product has 64 rows and 96 columns
// CHECK-NEXT:  help: use 64, 128 or 256 columns
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @stationary_width(%a: !a, %b: !b, %sum: !sum, %adds: i1) {
    "pipe.role"() ({
      "pipe.dot_into"(%a, %b, %sum, %adds) {step = "product"} : (!a, !b, !sum, i1) -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

!a = memref<96x64xf16, {channel = "c", space = "smem"}>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = memref<96x64xf32, {channel = "c", space = "tmem"}>

// CHECK:       error: product has 96 rows in each CTA
// CHECK-NEXT:  help: use 128 or 64, or 32 with one CTA
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @odd_rows(%a: !a, %b: !b, %sum: !sum, %adds: i1) {
    "pipe.role"() ({
      "pipe.dot_into"(%a, %b, %sum, %adds) {step = "product"} : (!a, !b, !sum, i1) -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

!a = memref<128x64xf16, {channel = "c", space = "smem"}>
!b = memref<64x256xf16, {channel = "c", space = "smem"}>
!sum = memref<128x512xf32, {channel = "c", space = "tmem"}>

// CHECK:       error: product has 512 columns
// CHECK-NEXT:  help: use more column_tiles
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @wide_pair(%a: !a, %b: !b, %sum: !sum, %adds: i1) {
    "pipe.role"() ({
      "pipe.dot_into"(%a, %b, %sum, %adds) {ctas = 2, step = "product"} : (!a, !b, !sum, i1) -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

!a = memref<64x64xf16, {channel = "c", space = "tmem"}>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = memref<64x128xf32, {channel = "c", space = "tmem"}>

// CHECK:       error: product reads 64 rows from tensor memory
// CHECK-NEXT:  help: pass them through smem
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @folded_operand(%a: !a, %b: !b, %sum: !sum, %adds: i1) {
    "pipe.role"() ({
      "pipe.dot_into"(%a, %b, %sum, %adds) {ctas = 2, step = "product"} : (!a, !b, !sum, i1) -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

!a = tensor<128x64xf16>
!b = memref<64x64xf16, {channel = "c", space = "smem"}>
!sum = memref<128x64xf32, {channel = "c", space = "tmem"}>

// CHECK:       error: product has its left operand in registers
// CHECK-NEXT:  help: produce that in another role
module attributes {attn.target = {mma = "tcgen05"}} {
  func.func @left_in_registers(%a: !a, %b: !b, %sum: !sum, %adds: i1) {
    "pipe.role"() ({
      "pipe.dot_into"(%a, %b, %sum, %adds) {step = "product"} : (!a, !b, !sum, i1) -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 1} : () -> ()
    return
  }
}
