// RUN: attnc-opt %s %every_pass_to_threads | FileCheck %s --implicit-check-not='{{"(attn|tile|pipe)[.]|tensor<}}'
// Softmax attention becomes TMA loads and wgmmas, in two roles that mbarriers join.

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       roles = {load = [4, 5], math = [0, 4]}
// CHECK:       chip = "sm_90a"
// CHECK-LABEL: llvm.func @attention
// CHECK:       nvvm.mbarrier.init
// CHECK:       nvvm.mbarrier.try_wait.parity
// CHECK-COUNT-4: nvvm.wgmma.mma_async {{.*}}m = 64, n = 32, k = 16
// CHECK:       nvvm.wgmma.wait.group.sync.aligned 0
// CHECK:       ex2
// CHECK:       wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16
// CHECK:       llvm.store {{.*}} !llvm.ptr<1>
// CHECK-COUNT-3: nvvm.cp.async.bulk.tensor.shared.cluster.global
module attributes {
  attn.target = {name = "sm_90a", mma = "wgmma", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix"], smem_bytes = 232448},
  attn.query = {heads = 2, capacity = "tokens", lengths = "q_lens", offsets = "q_offsets", offset = "q_offset"},
  attn.key = {heads = 1, capacity = "keys", lengths = "kv_lens", offsets = "kv_offsets", offset = "kv_offset"},
  attn.schedule = {query_rows = 64, key_rows = 32, lagging = ["load.v", "rescale", "accumulate"],
    rings = [{steps = ["load"], depth = 2}],
    roles = [{name = "math", warps = 4, steps = ["scores", "rescale", "accumulate", "weights", "sum", "narrow", "totals", "finish"]},
             {name = "load", warps = 1, steps = ["plan", "load.q", "load.k", "load.v"]}]}
} {
  func.func @attention() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %factor = arith.constant 0.125 : f32
    %p = "attn.softmax"(%s, %factor) : (!scores, f32) -> !scores
    %o = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}
