// RUN: attnc-opt %s %every_pass_to_threads | FileCheck %s --implicit-check-not='{{"(attn|tile|pipe)[.]|tensor<|try_wait|elect.sync|bulk|fence.proxy}}'
// Softmax attention becomes cp.async copies and mma.sync, with no instruction that needs Hopper.

!scores = tensor<?x?xf32>
!rows = tensor<?x64xf16>
!out = tensor<?x64xf32>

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
  attn.problem = {q_heads = 2, kv_heads = 1},
  attn.schedule = {query_rows = 16, key_rows = 16, copies = "cp_async",
    roles = [{name = "math", warps = 1, steps = ["scores", "weights", "sum", "narrow", "rescale", "accumulate", "totals", "finish"]},
             {name = "load", warps = 1, steps = ["load.q", "load.k", "load.v"]},
             {name = "plan", warps = 1, steps = ["plan"]}]}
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
