// RUN: attnc-opt %s %every_pass_to_threads | FileCheck %s --implicit-check-not='{{"(attn|tile|pipe)[.]|tensor<}}'
// Softmax attention becomes TMA loads and wgmmas, in two roles that mbarriers join.

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>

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
  attn.problem = {q_heads = 2, kv_heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, lagging = ["load.v", "rescale", "accumulate"],
    rings = [{steps = ["load"], depth = 2}],
    roles = [{name = "math", warps = 4, steps = ["scores", "rescale", "accumulate", "weights", "sum", "narrow", "totals", "finish"]},
             {name = "load", warps = 1, steps = ["plan", "load.q", "load.k", "load.v"]}]}
} {
  func.func @attention() {
    %q = "attn.operand"() {array = "q", axis = "query", depth = 64} : () -> !rows
    %k = "attn.operand"() {array = "k", axis = "key", depth = 64} : () -> !rows
    %s = "attn.contract"(%q, %k) : (!rows, !rows) -> !scores
    %v = "attn.operand"() {array = "v", axis = "key", depth = 64} : () -> !rows
    %factor = arith.constant 0.125 : f32
    %p = "attn.softmax"(%s, %factor) : (!scores, f32) -> !scores
    %o = "attn.mix"(%p, %v) : (!scores, !rows) -> !out
    "attn.output"(%o) {stored = "f16"} : (!out) -> ()
    return
  }
}
