// RUN: attnc-opt %s --split-input-file --idle-warpgroups | FileCheck %s

!a = tensor<128x64xf16>
!b = memref<64x64xf16, {channel = "b", space = "smem"}>
!sum = tensor<128x64xf32>

// The idle side has the barriers and turns of the other, in its order.
// CHECK-LABEL: @own_rows
// CHECK-NOT:   "tile.rows_in_use"
// CHECK:       scf.if
// CHECK-NEXT:  "pipe.barrier_wait"
// CHECK-NEXT:  "pipe.turn"
// CHECK-NEXT:  "pipe.barrier_arrive"
// CHECK-NEXT:  } else {
// CHECK-NEXT:  "pipe.barrier_wait"
// CHECK-NEXT:  "pipe.turn"
// CHECK-NEXT:  "pipe.wgmma"(
// CHECK-NEXT:  "pipe.wgmma_wait"(
// CHECK-NEXT:  "pipe.barrier_arrive"
func.func @own_rows(%a: !a, %b: !b, %count: i32, %lap: i32) {
  "pipe.role"() ({
    "tile.rows_in_use"(%count) : (i32) -> ()
    "pipe.barrier_wait"(%b, %lap) {side = "full"} : (!b, i32) -> ()
    "pipe.turn"() {action = "take", barrier = 1} : () -> ()
    %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
    "pipe.wgmma_wait"() {pending = 0} : () -> ()
    "pipe.barrier_arrive"(%b) {side = "empty"} : (!b) -> ()
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 8} : () -> ()
  return
}

// -----

!a = tensor<128x64xf16>
!b = memref<64x64xf16, {channel = "b", space = "smem"}>
!sum = tensor<128x64xf32>

// Another role would read what an idle warpgroup had not written.
// CHECK-LABEL: @sends
// CHECK-NOT:   "tile.rows_in_use"
// CHECK-NOT:   scf.if
func.func @sends(%a: !a, %b: !b, %count: i32) {
  "pipe.role"() ({
    "tile.rows_in_use"(%count) : (i32) -> ()
    %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!a, !b) -> !sum
    "pipe.barrier_arrive"(%b) {side = "full"} : (!b) -> ()
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 8} : () -> ()
  return
}
