// RUN: attnc-opt %s --lower-channels | FileCheck %s

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!half = tensor<64x64xf16>
!sum = tensor<64x64xf32>
!left = memref<128x64xf16, {channel = "left", space = "smem"}>
!into = memref<128x64xf32, {channel = "sums", space = "tmem"}>
!pair_into = memref<128x128xf32, {channel = "sums", space = "tmem"}>
!tall = tensor<128x64xf32>
!valid = tensor<64x1xi1>

// Each warp arrives once. The producer waits on the opposite parity, so its first lap finds every slot free.
// CHECK-LABEL: @plain
// CHECK:       "pipe.barrier_init"() {arrivals = 6 : i64, channel = "ring", side = "empty"}
// CHECK:       "pipe.barrier_init"() {arrivals = 1 : i64, channel = "ring", side = "full"}
// CHECK:       %[[COUNT:[^ ]+]] = llvm.load
// CHECK:       %[[INDEX:[^ ]+]] = arith.remui %[[COUNT]], %c4_i32
// CHECK:       %[[LAPS:[^ ]+]] = arith.divui %[[COUNT]], %c4_i32
// CHECK:       %[[LAP:[^ ]+]] = arith.remui %[[LAPS]], %c2_i32
// CHECK:       %[[SLOT:[^ ]+]] = "pipe.slot"(%[[INDEX]])
// CHECK:       %[[PARITY:[^ ]+]] = arith.xori %[[LAP]], %c1_i32
// CHECK-NEXT:  "pipe.barrier_wait"(%[[SLOT]], %[[PARITY]]) {side = "empty"}
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[SLOT]]) {side = "full"}
// CHECK:       name = "maker"
// CHECK:       %[[LAP:[^ ]+]] = arith.remui %{{[^ ,)]+}}, %c2_i32
// CHECK-NEXT:  %[[SLOT:[^ ]+]] = "pipe.slot"(
// CHECK-NEXT:  "pipe.barrier_wait"(%[[SLOT]], %[[LAP]]) {side = "full"}
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[SLOT]]) {side = "empty"}
func.func @plain() {
  "pipe.channel"() {name = "ring", space = "smem", depth = 4} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.commit"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.wait"() : () -> !slot
    "pipe.release"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "first", first_warp = 1, warps = 2} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.wait"() : () -> !slot
    "pipe.release"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "second", first_warp = 3, warps = 4} : () -> ()
  return
}

// A count that wraps at 2^32 would skip slots of a ring of three, so it wraps after two laps.
// CHECK-LABEL: @three_slots
// CHECK:       %[[COUNT:[^ ]+]] = llvm.load
// CHECK:       %[[AT_END:[^ ]+]] = arith.cmpi eq, %[[COUNT]], %c5_i32
// CHECK:       %[[NEXT:[^ ]+]] = arith.select %[[AT_END]], %c0_i32
// CHECK:       llvm.store %[[NEXT]]
func.func @three_slots() {
  "pipe.channel"() {name = "ring", space = "smem", depth = 3} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.wait"() : () -> !slot
    "pipe.release"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "user", first_warp = 0, warps = 1} : () -> ()
  return
}

// Ordinary stores are fenced before a wgmma may read them.
// CHECK-LABEL: @proxies
// CHECK:       "pipe.write"(%[[SLOT:[^ ,:)]+]],
// CHECK-NEXT:  "pipe.fence"() {kind = "async_proxy"}
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[SLOT]]) {side = "full"}
func.func @proxies(%x: !half) {
  "pipe.channel"() {name = "ring", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.write"(%slot, %x) : (!slot, !half) -> ()
    "pipe.commit"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "maker", first_warp = 4, warps = 4} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.wait"() : () -> !slot
    %y = "pipe.wgmma"(%x, %slot) {shape = [64, 64, 16]} : (!half, !slot) -> !sum
    "pipe.release"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 4} : () -> ()
  return
}

// Every thread's cp.asyncs arrive. Those threads do not wait, so the reader has the fence.
// CHECK-LABEL: @gathered
// CHECK:       {arrivals = 64 : i64, channel = "ring", side = "full"}
// CHECK:       "pipe.gather"(
// CHECK-NEXT:  "pipe.barrier_arrive"(%{{[^ ,)]+}}) {after = "copies", side = "full"}
// CHECK:       "pipe.barrier_wait"({{.*}}side = "full"
// CHECK-NEXT:  "pipe.fence"() {kind = "async_proxy"}
// CHECK-NEXT:  "pipe.wgmma"(
func.func @gathered(%x: !half, %column: i32, %valid: !valid) {
  "pipe.channel"() {name = "ring", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.gather"(%slot, %column, %valid) {array = "x", depth = 64} : (!slot, i32, !valid) -> ()
    "pipe.commit"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "loader", first_warp = 4, warps = 2} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.wait"() : () -> !slot
    %y = "pipe.wgmma"(%x, %slot) {shape = [64, 64, 16]} : (!half, !slot) -> !sum
    "pipe.release"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "math", first_warp = 0, warps = 4} : () -> ()
  return
}

// The MMA itself arrives, and tensor memory is fenced on both sides of a barrier.
// The producer of its operand waits for that arrival before it leaves.
// CHECK-LABEL: @tensor_memory
// CHECK:       "pipe.expect_bytes"(
// CHECK:       "pipe.barrier_wait"({{.*}}side = "empty"
// CHECK:       name = "loader"
// CHECK:       "pipe.tcgen05_mma"(%{{[^ ,)]+}}, %[[B:[^ ,:)]+]], %[[SUM:[^ ,:)]+]],
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[B]]) {after = "mma", side = "empty"}
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[SUM]]) {after = "mma", side = "full"}
// CHECK:       "pipe.barrier_wait"(
// CHECK-NEXT:  "pipe.fence"() {kind = "tmem_after_sync"}
// CHECK-NEXT:  "pipe.read"(
// CHECK-NEXT:  "pipe.fence"() {kind = "tmem_before_sync"}
// CHECK-NEXT:  "pipe.barrier_arrive"(%{{[^ ,)]+}}) {side = "empty"}
func.func @tensor_memory(%a: !left, %adds: i1) {
  "pipe.channel"() {name = "ring", space = "smem", depth = 1} : () -> ()
  "pipe.channel"() {name = "sums", space = "tmem", depth = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.acquire"() : () -> !slot
    "pipe.expect_bytes"(%b) {size = 8192} : (!slot) -> ()
    gpu.yield
  }) {name = "loader", first_warp = 5, warps = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.wait"() : () -> !slot
    %sum = "pipe.acquire"() : () -> !into
    "pipe.tcgen05_mma"(%a, %b, %sum, %adds) {shape = [128, 64, 16]} : (!left, !slot, !into, i1) -> ()
    "pipe.release"(%b) : (!slot) -> ()
    "pipe.commit"(%sum) : (!into) -> ()
    gpu.yield
  }) {name = "mma", first_warp = 4, warps = 1} : () -> ()
  "pipe.role"() ({
    %sum = "pipe.wait"() : () -> !into
    %x = "pipe.read"(%sum) : (!into) -> !tall
    "pipe.release"(%sum) : (!into) -> ()
    gpu.yield
  }) {name = "reader", first_warp = 0, warps = 4} : () -> ()
  return
}

// One fence serves both waits.
// CHECK-LABEL: @one_fence
// CHECK:       "pipe.barrier_wait"(
// CHECK-NOT:   "pipe.fence"
// CHECK:       "pipe.barrier_wait"(
// CHECK-NEXT:  "pipe.fence"() {kind = "tmem_after_sync"}
// CHECK-NEXT:  "pipe.read"(
func.func @one_fence() {
  "pipe.channel"() {name = "sums", space = "tmem", depth = 2} : () -> ()
  "pipe.role"() ({
    %first = "pipe.wait"() : () -> !into
    %second = "pipe.wait"() : () -> !into
    %x = "pipe.read"(%first) : (!into) -> !tall
    gpu.yield
  }) {name = "reader", first_warp = 0, warps = 4} : () -> ()
  return
}

// Nothing waits or arrives on the empty side of a self-timed ring.
// CHECK-LABEL: @self_timed
// CHECK-NOT:   "empty"
// CHECK:       "pipe.barrier_arrive"(%{{[^ ,)]+}}) {side = "full"}
// CHECK-NOT:   "empty"
// CHECK:       "pipe.barrier_wait"({{.*}}side = "full"
// CHECK-NOT:   "empty"
func.func @self_timed() {
  "pipe.channel"() {name = "sums", space = "tmem", depth = 1, self_timed = true} : () -> ()
  "pipe.role"() ({
    %sum = "pipe.acquire"() : () -> !into
    "pipe.commit"(%sum) : (!into) -> ()
    gpu.yield
  }) {name = "maker", first_warp = 0, warps = 4} : () -> ()
  "pipe.role"() ({
    %sum = "pipe.wait"() : () -> !into
    "pipe.release"(%sum) : (!into) -> ()
    gpu.yield
  }) {name = "user", first_warp = 4, warps = 4} : () -> ()
  return
}

// Only the leader of a pair issues the MMA. It tells both CTAs, and the readers of both answer it.
// CHECK-LABEL: @pair
// CHECK:       {arrivals = 8 : i64, channel = "sums", side = "empty"}
// CHECK:       {arrivals = 1 : i64, channel = "sums", side = "full"}
// CHECK:       "pipe.fence"() {kind = "tmem_after_sync"}
// CHECK:       %[[RANK:[^ ]+]] = nvvm.read.ptx.sreg.cluster.ctarank
// CHECK:       %[[LEADS:[^ ]+]] = arith.cmpi eq, %[[RANK]], %c0_i32
// CHECK-NEXT:  scf.if %[[LEADS]]
// CHECK-NEXT:  "pipe.tcgen05_mma"(
// CHECK:       scf.if
// CHECK-NEXT:  "pipe.barrier_arrive"(%{{[^ ,)]+}}) {after = "mma", side = "full", to = "all"}
// CHECK:       "pipe.barrier_arrive"(%{{[^ ,)]+}}) {side = "empty", to = "leader"}
func.func @pair(%a: !left, %b: !slot, %adds: i1) attributes {cluster = 2} {
  "pipe.channel"() {name = "sums", space = "tmem", depth = 1} : () -> ()
  "pipe.role"() ({
    %sum = "pipe.acquire"() : () -> !pair_into
    "pipe.tcgen05_mma"(%a, %b, %sum, %adds) {ctas = 2, shape = [256, 128, 16]} : (!left, !slot, !pair_into, i1) -> ()
    "pipe.commit"(%sum) : (!pair_into) -> ()
    gpu.yield
  }) {name = "mma", first_warp = 4, warps = 1} : () -> ()
  "pipe.role"() ({
    %sum = "pipe.wait"() : () -> !pair_into
    "pipe.release"(%sum) : (!pair_into) -> ()
    gpu.yield
  }) {name = "reader", first_warp = 0, warps = 4} : () -> ()
  return
}

// A multicast overwrites the slot in both CTAs, so it waits for the readers of both.
// CHECK-LABEL: @multicast
// CHECK:       {arrivals = 8 : i64, channel = "ring", side = "empty"}
// CHECK:       {arrivals = 1 : i64, channel = "ring", side = "full"}
// CHECK:       "pipe.barrier_arrive"(%{{[^ ,)]+}}) {side = "empty", to = "all"}
func.func @multicast(%issue: i1, %at: i32) attributes {cluster = 2} {
  "pipe.channel"() {name = "ring", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.expect_bytes"(%slot) {size = 8192} : (!slot) -> ()
    "pipe.tma_load"(%slot, %issue, %at, %at, %issue, %at, %at) {tensor_map = {box = [64, 32]}, to = "all"} : (!slot, i1, i32, i32, i1, i32, i32) -> ()
    gpu.yield
  }) {name = "loader", first_warp = 4, warps = 1} : () -> ()
  "pipe.role"() ({
    %slot = "pipe.wait"() : () -> !slot
    "pipe.release"(%slot) : (!slot) -> ()
    gpu.yield
  }) {name = "reader", first_warp = 0, warps = 4} : () -> ()
  return
}

// cp.async signals its own CTA. The second CTA's MMA warp passes that on, and counts once in each.
// CHECK-LABEL: @relay
// CHECK:       {arrivals = 33 : i64, channel = "ring", side = "full"}
// CHECK:       "pipe.barrier_arrive"(%{{[^ ,)]+}}) {after = "copies", side = "full"}
// CHECK:       arith.cmpi ne
// CHECK-NEXT:  scf.if
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[SLOT:[^ ,)]+]]) {side = "full"}
// CHECK:       "pipe.barrier_wait"(%[[SLOT]],
// CHECK-NEXT:  "pipe.fence"() {kind = "async_proxy"}
// CHECK:       arith.cmpi ne
// CHECK-NEXT:  scf.if
// CHECK-NEXT:  "pipe.barrier_arrive"(%[[SLOT]]) {side = "full", to = "leader"}
func.func @relay(%a: !left, %sum: !pair_into, %adds: i1, %column: i32, %valid: !valid) attributes {cluster = 2} {
  "pipe.channel"() {name = "ring", space = "smem", depth = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.acquire"() : () -> !slot
    "pipe.gather"(%b, %column, %valid) {array = "x", depth = 64} : (!slot, i32, !valid) -> ()
    "pipe.commit"(%b) : (!slot) -> ()
    gpu.yield
  }) {name = "loader", first_warp = 0, warps = 1} : () -> ()
  "pipe.role"() ({
    %b = "pipe.wait"() : () -> !slot
    "pipe.tcgen05_mma"(%a, %b, %sum, %adds) {ctas = 2, shape = [256, 128, 16]} : (!left, !slot, !pair_into, i1) -> ()
    "pipe.release"(%b) : (!slot) -> ()
    gpu.yield
  }) {name = "mma", first_warp = 1, warps = 1} : () -> ()
  return
}
