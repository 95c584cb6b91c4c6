// RUN: attnc-opt %s --split-input-file --take-turns | FileCheck %s

!a = tensor<128x64xf16>
!b = memref<64x64xf16, {channel = "b", space = "smem"}>
!sum = tensor<128x64xf32>

// A wait ends a run. Each role has a barrier for each warpgroup, and one warpgroup needs no turns.
// CHECK-LABEL: @runs
// CHECK:       "pipe.turn"() {action = "start", barrier = 1 : i64}
// CHECK-NEXT:  action = "take"
// CHECK-NEXT:  "pipe.wgmma"(
// CHECK-NEXT:  "pipe.wgmma"(
// CHECK-NEXT:  action = "pass"
// CHECK-NEXT:  "pipe.wgmma_wait"(
// CHECK-NEXT:  action = "take"
// CHECK-NEXT:  "pipe.wgmma"(
// CHECK-NEXT:  action = "pass"
// CHECK-NEXT:  action = "end"
// CHECK:       name = "first"
// CHECK:       "pipe.turn"() {action = "take", barrier = 3 : i64}
// CHECK:       name = "second"
// CHECK-NOT:   "pipe.turn"
// CHECK:       name = "alone"
module attributes {attn.schedule = {take_turns = true}} {
  func.func @runs(%a: !a, %b: !b) {
    "pipe.role"() ({
      %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
      %y = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
      "pipe.wgmma_wait"() {pending = 0} : () -> ()
      %z = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "first", first_warp = 0, warps = 8} : () -> ()
    "pipe.role"() ({
      %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "second", first_warp = 8, warps = 8} : () -> ()
    "pipe.role"() ({
      %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
      gpu.yield
    }) {name = "alone", first_warp = 16, warps = 4} : () -> ()
    return
  }
}

// -----

!a = tensor<128x64xf16>
!b = memref<64x64xf16, {channel = "b", space = "smem"}>
!sum = tensor<128x64xf32>

// CHECK-LABEL: @not_asked
// CHECK-NOT:   "pipe.turn"
func.func @not_asked(%a: !a, %b: !b) {
  "pipe.role"() ({
    %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 8} : () -> ()
  return
}
