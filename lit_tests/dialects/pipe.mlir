// RUN: not attnc-opt %s --split-input-file 2>&1 | FileCheck %s
// What the pipe ops' verifiers reject.

// CHECK:       error: pipe.role: needs at least one warp
func.func @no_warps() {
  "pipe.role"() ({
    gpu.yield
  }) {name = "idle", first_warp = 0, warps = 0} : () -> ()
  return
}

// -----

// CHECK:       error: pipe.channel: space must be "smem" or "tmem"
func.func @unknown_space() {
  "pipe.channel"() {name = "ring", space = "global", depth = 1} : () -> ()
  return
}

// -----

// CHECK:       error: pipe.channel: needs at least one slot
func.func @no_slots() {
  "pipe.channel"() {name = "ring", space = "smem", depth = 0} : () -> ()
  return
}

// -----

!sum = tensor<64x64xf32>
!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.read: the values must be what the slot holds
func.func @other_type(%slot: !slot) {
  %x = "pipe.read"(%slot) : (!slot) -> !sum
  return
}

// -----

!scalars = memref<1x2xi32, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.write: the values must be what the slot holds
func.func @too_many_scalars(%slot: !scalars, %x: i32) {
  "pipe.write"(%slot, %x, %x, %x) : (!scalars, i32, i32, i32) -> ()
  return
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.tma_load: needs one coordinate a dimension
func.func @one_coordinate(%slot: !slot, %issue: i1, %at: i32) {
  "pipe.tma_load"(%slot, %issue, %at, %at, %issue, %at) {tensor_map = {box = [64, 64]}} : (!slot, i1, i32, i32, i1, i32) -> ()
  return
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!sum_slot = memref<64x64xf32, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.dot_into: the result must be in tensor memory
func.func @into_smem(%a: !slot, %sum: !sum_slot, %adds: i1) {
  "pipe.dot_into"(%a, %a, %sum, %adds) : (!slot, !slot, !sum_slot, i1) -> ()
  return
}

// -----

!sum = tensor<64x64xf32>
!narrow = tensor<64x32xf16>
!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.wgmma: contracts 32 columns with 64
func.func @inner_extents(%a: !narrow, %b: !slot) {
  %x = "pipe.wgmma"(%a, %b) {shape = [64, 64, 16]} : (!narrow, !slot) -> !sum
  return
}

// -----

// CHECK:       error: pipe.turn: action must be start, take, pass or end
func.func @unknown_action() {
  "pipe.turn"() {action = "skip", barrier = 1} : () -> ()
  return
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// CHECK:       error: pipe.barrier_arrive: side must be "full" or "empty"
func.func @unknown_side(%slot: !slot) {
  "pipe.barrier_arrive"(%slot) {side = "both"} : (!slot) -> ()
  return
}

// -----

// CHECK:       error: pipe.fence: kind must be one of async_proxy,
func.func @unknown_fence() {
  "pipe.fence"() {kind = "global"} : () -> ()
  return
}
