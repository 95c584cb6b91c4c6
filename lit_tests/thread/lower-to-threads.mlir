// RUN: attnc-opt %s --split-input-file --infer-layouts --lower-to-threads | FileCheck %s
// Layouts are inferred first, since they are too long to write out.

// Arguments become parameters, and the plan says how to compute them. Each budget has its own branch.
// CHECK:       attn.plan = {launches = [{cluster = 1 : i64, function = "budgets", grid = ["batch", "1", "1"]
// CHECK-SAME:  {kind = "f32", value = "scale"}
// CHECK-SAME:  roles = {large = [0, 8], small = [8, 9]}
// CHECK-SAME:  threads = 384
// CHECK:       gpu.module @kernels [#nvvm.target<O = 3, chip = "sm_90a"
// CHECK:       llvm.func @budgets(%[[SCALE:[^ ,:)]+]]: f32
// CHECK-SAME:  nvvm.reqntid = array<i32: 384, 1, 1>
// CHECK:       %[[WARP:[^ ]+]] = nvvm.shfl.sync idx
// CHECK:       %[[IS_LARGE:[^ ]+]] = arith.cmpi slt, %[[WARP]], %c8_i32
// CHECK-NEXT:  scf.if %[[IS_LARGE]]
// CHECK-NEXT:  nvvm.setmaxregister increase 232
// CHECK:       llvm.store %[[SCALE]]
// CHECK:       nvvm.setmaxregister decrease 40
// CHECK-NOT:   func.func
module attributes {attn.target = {name = "sm_90a", mma = "wgmma", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix"]}} {
  func.func @budgets() attributes {grid = ["batch"]} {
    "pipe.role"() ({
      %true = arith.constant true
      %x = "tile.argument"() {formula = "scale"} : () -> f32
      "tile.store"(%x, %true) {array = "out"} : (f32, i1) -> ()
      gpu.yield
    }) {name = "large", first_warp = 0, warps = 8, registers = 232} : () -> ()
    "pipe.role"() ({
      gpu.yield
    }) {name = "small", first_warp = 8, warps = 1, registers = 40} : () -> ()
    return
  }
}

// -----

!keys = tensor<1x128xf32>
!positions = tensor<1x128xi32>

// A thread adds up its four columns, then the warp exchanges five times.
// CHECK-LABEL: llvm.func @reduction
// CHECK-COUNT-4: llvm.load {{.*}} -> f32
// CHECK-COUNT-3: arith.addf
// CHECK-COUNT-5: nvvm.shfl.sync bfly
// CHECK-NOT:   nvvm.shfl.sync
// CHECK:       llvm.store
module attributes {attn.target = {name = "sm_90a", mma = "wgmma", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix"]}} {
  func.func @reduction() {
    "pipe.role"() ({
      %true = arith.constant true
      %at = "tile.iota"() : () -> !positions
      %x = "tile.lookup"(%at) {array = "x", stored = "f32"} : (!positions) -> !keys
      %total = "tile.reduce"(%x) {kind = "sum"} : (!keys) -> f32
      "tile.store"(%total, %true) {array = "out"} : (f32, i1) -> ()
      gpu.yield
    }) {name = "adder", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!sum = tensor<64x64xf32>

// Every slot's barrier is initialized before any role starts. A depth of 64 is four wgmmas in one group.
// CHECK-LABEL: llvm.func @hopper
// CHECK-SAME:  llvm.byval = !llvm.array<128 x i8>
// CHECK:       nvvm.prefetch tensormap
// CHECK-COUNT-2: nvvm.mbarrier.init
// CHECK:       nvvm.barrier0
// CHECK:       nvvm.mbarrier.try_wait.parity
// CHECK:       nvvm.wgmma.fence.aligned
// CHECK-COUNT-4: nvvm.wgmma.mma_async {{.*}}m = 64, n = 64, k = 16
// CHECK-NEXT:  llvm.extractvalue
// CHECK:       nvvm.wgmma.commit.group.sync.aligned
// CHECK:       nvvm.wgmma.wait.group.sync.aligned 0
// CHECK:       createpolicy.fractional.L2::evict_first
// CHECK:       %[[POLICY:[^ ]+]] = arith.select
// CHECK:       nvvm.mbarrier.arrive.expect_tx %{{[^ ,)]+}}, %c8192_i32
// CHECK:       nvvm.cp.async.bulk.tensor.shared.cluster.global {{.*}}l2_cache_hint = %[[POLICY]]
module attributes {attn.target = {name = "sm_90a", mma = "wgmma", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix"]}} {
  func.func @hopper() {
    "pipe.channel"() {name = "ring", space = "smem", depth = 2, offset = 0, stride = 8192, barriers = 16384} : () -> ()
    "pipe.barrier_init"() {channel = "ring", side = "full", arrivals = 1} : () -> ()
    "pipe.role"() ({
      %c0 = arith.constant 0 : i32
      %slot = "pipe.slot"(%c0) : (i32) -> !slot
      "pipe.barrier_wait"(%slot, %c0) {side = "full"} : (!slot, i32) -> ()
      %x = "pipe.wgmma"(%slot, %slot) {shape = [64, 64, 16]} : (!slot, !slot) -> !sum
      "pipe.wgmma_wait"() {pending = 0} : () -> ()
      gpu.yield
    }) {name = "math", first_warp = 0, warps = 4} : () -> ()
    "pipe.role"() ({
      %c0 = arith.constant 0 : i32
      %slot = "pipe.slot"(%c0) : (i32) -> !slot
      %one = "pipe.elect"() : () -> i1
      "pipe.expect_bytes"(%slot) {size = 8192} : (!slot) -> ()
      "pipe.tma_load"(%slot, %one, %c0, %c0, %one, %c0, %c0) {tensor_map = {address = "x", dims = ["64", "64"], strides = ["128"], box = [64, 64]}} : (!slot, i1, i32, i32, i1, i32, i32) -> ()
      gpu.yield
    }) {name = "loader", first_warp = 4, warps = 1} : () -> ()
    return
  }
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!left = memref<128x64xf16, {channel = "left", space = "smem"}>
!into = memref<128x64xf32, {channel = "sums", space = "tmem"}>
!tall = tensor<128x64xf32>

// Tensor memory is allocated around the roles. One thread issues the MMAs, and only the first may overwrite.
// CHECK-LABEL: llvm.func @blackwell
// CHECK:       nvvm.tcgen05.alloc %{{[^ ,)]+}}, %c64_i32
// CHECK:       nvvm.tcgen05.relinquish_alloc_permit
// CHECK-COUNT-2: nvvm.tcgen05.ld
// CHECK:       nvvm.tcgen05.wait <load>
// CHECK:       %[[ONE:[^ ]+]] = nvvm.elect.sync
// CHECK-NEXT:  scf.if %[[ONE]]
// CHECK:       nvvm.tcgen05.mma {{.*}}, %false
// CHECK-COUNT-3: nvvm.tcgen05.mma {{.*}}, %true
// CHECK:       nvvm.tcgen05.commit
// CHECK:       nvvm.barrier0
// CHECK:       nvvm.tcgen05.dealloc %{{[^ ,)]+}}, %c64_i32
module attributes {
  attn.target = {name = "sm_100a", mma = "tcgen05", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix", "f32x2"]}
} {
  func.func @blackwell() attributes {tmem_columns = 64, tmem_address = 24624} {
    "pipe.channel"() {name = "left", space = "smem", depth = 1, offset = 0, stride = 16384, barriers = 24576} : () -> ()
    "pipe.channel"() {name = "ring", space = "smem", depth = 1, offset = 16384, stride = 8192, barriers = 24592} : () -> ()
    "pipe.channel"() {name = "sums", space = "tmem", depth = 1, offset = 0, stride = 64, barriers = 24608} : () -> ()
    "pipe.role"() ({
      %c0 = arith.constant 0 : i32
      %sum = "pipe.slot"(%c0) : (i32) -> !into
      %x = "pipe.read"(%sum) : (!into) -> !tall
      gpu.yield
    }) {name = "reader", first_warp = 0, warps = 4} : () -> ()
    "pipe.role"() ({
      %c0 = arith.constant 0 : i32
      %false = arith.constant false
      %a = "pipe.slot"(%c0) : (i32) -> !left
      %b = "pipe.slot"(%c0) : (i32) -> !slot
      %sum = "pipe.slot"(%c0) : (i32) -> !into
      "pipe.tcgen05_mma"(%a, %b, %sum, %false) {shape = [128, 64, 16]} : (!left, !slot, !into, i1) -> ()
      "pipe.barrier_arrive"(%sum) {side = "full", after = "mma"} : (!into) -> ()
      gpu.yield
    }) {name = "mma", first_warp = 4, warps = 1} : () -> ()
    return
  }
}

// -----

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>

// An arrival at the leader goes through the cluster's window, and no CTA leaves before the other is done.
// CHECK-LABEL: llvm.func @cluster
// CHECK-SAME:  nvvm.cluster_dim = array<i32: 2, 1, 1>
// CHECK:       nvvm.fence.mbarrier.init
// CHECK:       nvvm.cluster.wait
// CHECK:       %[[REMOTE:[^ ]+]] = nvvm.mapa %{{[^ ,)]+}}, %c0_i32
// CHECK-NEXT:  nvvm.mbarrier.arrive %[[REMOTE]]
// CHECK:       nvvm.cluster.arrive
// CHECK-NEXT:  nvvm.cluster.wait
// CHECK-NEXT:  llvm.return
module attributes {
  attn.target = {name = "sm_100a", mma = "tcgen05", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix", "f32x2"]}
} {
  func.func @cluster() attributes {cluster = 2} {
    "pipe.channel"() {name = "ring", space = "smem", depth = 1, offset = 0, stride = 8192, barriers = 8192} : () -> ()
    "pipe.barrier_init"() {channel = "ring", side = "empty", arrivals = 2} : () -> ()
    "pipe.role"() ({
      %c0 = arith.constant 0 : i32
      %slot = "pipe.slot"(%c0) : (i32) -> !slot
      "pipe.barrier_arrive"(%slot) {side = "empty", to = "leader"} : (!slot) -> ()
      gpu.yield
    }) {name = "reader", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

// A pair allocates only once both CTAs have started, and frees only once both are done.
// CHECK-LABEL: llvm.func @pair
// CHECK:       nvvm.cluster.arrive.relaxed
// CHECK-NEXT:  nvvm.cluster.wait
// CHECK:       nvvm.tcgen05.alloc {{.*}}cta_2
// CHECK:       nvvm.barrier0
// CHECK:       nvvm.cluster.wait
// CHECK:       nvvm.tcgen05.dealloc {{.*}}cta_2
module attributes {
  attn.target = {name = "sm_100a", mma = "tcgen05", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix", "f32x2"]}
} {
  func.func @pair() attributes {cluster = 2, tmem_columns = 64, tmem_address = 0} {
    "pipe.role"() ({
      gpu.yield
    }) {name = "idle", first_warp = 0, warps = 1} : () -> ()
    return
  }
}

// -----

// A function that overlaps waits for the one before where it says so, and one thread waits before it ends.
// CHECK:       workspace_bytes = "0 + cdiv(max(1, batch) * 2, 256) * 256 + cdiv((1 * 4 if (1) else 0), 256) * 256"
// CHECK-LABEL: llvm.func @first
// CHECK:       nvvm.griddepcontrol launch_dependents
// CHECK-LABEL: llvm.func @second
// CHECK-NOT:   nvvm.griddepcontrol
// CHECK:       llvm.store
// CHECK:       nvvm.griddepcontrol wait
// CHECK:       llvm.atomicrmw add
// CHECK:       nvvm.read.ptx.sreg.ctaid.x
// CHECK:       scf.if
// CHECK-NEXT:  nvvm.griddepcontrol wait
module attributes {attn.target = {name = "sm_90a", mma = "wgmma", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix", "griddepcontrol"]}} {
  "tile.scratch"() {array = "results", stored = "f16", sizes = ["batch"]} : () -> ()
  "tile.scratch"() {array = "counter", stored = "i32", sizes = ["1"], needed_if = "1"} : () -> ()
  func.func @first() {
    "pipe.role"() ({
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 1} : () -> ()
    return
  }
  func.func @second() attributes {overlaps = true} {
    "pipe.role"() ({
      %zero = arith.constant 0 : i32
      %one = arith.constant 1.0 : f16
      %true = arith.constant true
      "tile.store"(%one, %true, %zero) {array = "results"} : (f16, i1, i32) -> ()
      "tile.await_launch"() : () -> ()
      %x = "tile.claim"() {array = "counter"} : () -> i32
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 1} : () -> ()
    return
  }
}
