// RUN: attnc-opt %s %every_pass_to_threads | FileCheck %s --implicit-check-not='{{"(attn|tile|pipe)[.]|tensor<|try_wait|elect.sync|bulk|fence.proxy}}'
// Softmax attention becomes cp.async copies and mma.sync, with no instruction that needs Hopper.

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       chip = "sm_80"
// CHECK-LABEL: llvm.func @attention
// CHECK:       nvvm.mbarrier.init
// CHECK:       nvvm.mbarrier.test.wait
// CHECK:       ldmatrix
// CHECK:       mma.sync
// CHECK:       ex2
// CHECK:       mma.sync
// CHECK:       llvm.store {{.*}} !llvm.ptr<1>
// CHECK:       cp.async
// CHECK:       nvvm.cp.async.mbarrier.arrive
module attributes {
  attn.target = {name = "sm_80", mma = "mma_sync", smem_bytes = 166912},
  attn.query = {heads = 2, capacity = "tokens", lengths = "q_lens", offsets = "q_offsets", offset = "q_offset"},
  attn.key = {heads = 1, capacity = "keys", lengths = "kv_lens", offsets = "kv_offsets", offset = "kv_offset"},
  attn.schedule = {query_rows = 16, key_rows = 16, copies = "cp_async",
    roles = [{name = "math", warps = 1, steps = ["scores", "weights", "sum", "narrow", "rescale", "accumulate", "totals", "finish"]},
             {name = "load", warps = 1, steps = ["load.q", "load.k", "load.v"]},
             {name = "plan", warps = 1, steps = ["plan"]}]}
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
