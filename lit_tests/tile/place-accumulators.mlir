// RUN: attnc-opt %s --split-input-file --place-accumulators | FileCheck %s

!factor = tensor<128x64xf16>
!square = tensor<64x64xf16>
!sum = tensor<128x64xf32>

// The MMA keeps the slot for the whole loop, and overwrites it on the first iteration.
// CHECK-LABEL: @kept
// CHECK:       "pipe.channel"() {depth = 1 : i64, name = "add", space = "tmem"}
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.acquire"() {step = "add"}
// CHECK:       scf.for %[[I:[^ ,:)]+]] =
// CHECK:       %[[LATER:[^ ]+]] = arith.cmpi sgt, %[[I]], %c0_i32
// CHECK:       "pipe.dot_into"(%arg0, %arg1, %[[SLOT]], %[[LATER]])
// CHECK:       "pipe.commit"(%[[SLOT]])
// CHECK:       %[[FULL:[^ ]+]] = "pipe.wait"() {step = "finish"}
// CHECK:       %[[SUM:[^ ]+]] = "pipe.read"(%[[FULL]]) {step = "finish", streamed = true}
// CHECK:       %[[NEGATED:[^ ]+]] = arith.negf %[[SUM]]
// CHECK:       call @use(%[[NEGATED]])
// CHECK-NEXT:  "pipe.release"(%[[FULL]])
module attributes {attn.target = {mma = "tcgen05"}, attn.schedule = {roles = []}} {
  func.func private @use(!sum)
  func.func @kept(%a: !factor, %b: !square, %n: i32) {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %zero = arith.constant 0.0 : f32
    %zeros = "tile.broadcast"(%zero) : (f32) -> !sum
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %zeros) -> (!sum) : i32 {
      %new = "tile.dot"(%a, %b, %old) {step = "add"} : (!factor, !square, !sum) -> !sum
      scf.yield %new : !sum
    } {tile.stream = {rows = 64, masked = false}}
    %negated = arith.negf %r {step = "finish"} : !sum
    func.call @use(%negated) {step = "finish"} : (!sum) -> ()
    return
  }
}

// -----

!factor = tensor<128x64xf16>
!square = tensor<64x64xf16>
!sum = tensor<128x64xf32>
!per_row = tensor<128x1xf32>

// A rescale and the MMA hand the slot back and forth. A rare rescale is skipped where every factor is 1.
// CHECK-LABEL: @rescaled
// CHECK:       scf.for
// CHECK:       %[[OWN:[^ ]+]] = "pipe.acquire"() {step = "rescale"}
// CHECK:       %[[ANY:[^ ]+]] = "tile.any"(
// CHECK:       %[[NEEDED:[^ ]+]] = arith.andi %{{[^ ,)]+}}, %[[ANY]]
// CHECK:       scf.if %[[NEEDED]]
// CHECK:       %[[OLD:[^ ]+]] = "pipe.read"(%[[OWN]])
// CHECK:       %[[SCALED:[^ ]+]] = arith.mulf %[[OLD]],
// CHECK:       "pipe.write"(%[[OWN]], %[[SCALED]])
// CHECK:       "pipe.commit"(%[[OWN]])
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.wait"() {step = "add"}
// CHECK:       "pipe.dot_into"(%arg0, %arg1, %[[SLOT]],
// CHECK-NEXT:  "pipe.release"(%[[SLOT]])
// CHECK:       %[[LAST:[^ ]+]] = "pipe.acquire"() {peek = true, step = "finish"}
// CHECK:       %[[SUM:[^ ]+]] = "pipe.read"(%[[LAST]])
// CHECK:       arith.negf %[[SUM]]
module attributes {
  attn.target = {mma = "tcgen05"},
  attn.schedule = {roles = [{name = "fix", steps = ["rescale", "finish"]}]}
} {
  func.func @rescaled(%a: !factor, %b: !square, %factor: !per_row, %n: i32) -> !sum {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %zero = arith.constant 0.0 : f32
    %zeros = "tile.broadcast"(%zero) : (f32) -> !sum
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %zeros) -> (!sum) : i32 {
      %scaled = "tile.rescale"(%old, %factor) {rarely = true, step = "rescale"} : (!sum, !per_row) -> !sum
      %new = "tile.dot"(%a, %b, %scaled) {step = "add"} : (!factor, !square, !sum) -> !sum
      scf.yield %new : !sum
    } {tile.stream = {rows = 64, masked = false}}
    %negated = arith.negf %r {step = "finish"} : !sum
    return %negated : !sum
  }
}

// -----

!factor = tensor<128x64xf16>
!square = tensor<64x64xf16>
!sum = tensor<128x64xf32>

// Without tensor memory, accumulators stay in registers.
// CHECK-LABEL: @in_registers
// CHECK-NOT:   "pipe.
// CHECK:       "tile.dot"
module attributes {attn.target = {mma = "wgmma"}} {
  func.func @in_registers(%a: !factor, %b: !square, %n: i32) -> !sum {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %zero = arith.constant 0.0 : f32
    %zeros = "tile.broadcast"(%zero) : (f32) -> !sum
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %zeros) -> (!sum) : i32 {
      %new = "tile.dot"(%a, %b, %old) {step = "add"} : (!factor, !square, !sum) -> !sum
      scf.yield %new : !sum
    } {tile.stream = {rows = 64, masked = false}}
    return %r : !sum
  }
}
