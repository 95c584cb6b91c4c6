// RUN: attnc-opt %s %every_pass_to_threads | FileCheck %s --implicit-check-not='{{"(attn|tile|pipe)[.]|tensor<}}'
// Softmax attention becomes TMA loads and tcgen05 MMAs. The weights lie over the scores in tensor memory.

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// CHECK:       roles = {correction = [4, 8], load = [9, 10], mma = [8, 9], softmax = [0, 4]}
// CHECK-SAME:  tmem_columns = 256
// CHECK:       chip = "sm_100a"
// CHECK-LABEL: llvm.func @attention
// CHECK:       nvvm.tcgen05.alloc
// CHECK:       nvvm.tcgen05.ld
// CHECK:       ex2
// CHECK:       nvvm.tcgen05.st
// CHECK:       llvm.store {{.*}} !llvm.ptr<1>
// CHECK-COUNT-4: nvvm.tcgen05.mma
// CHECK:       nvvm.tcgen05.commit
// CHECK-COUNT-3: nvvm.cp.async.bulk.tensor.shared.cluster.global
// CHECK:       nvvm.tcgen05.dealloc
module attributes {
  attn.target = {name = "sm_100a", mma = "tcgen05", instructions = ["cp.async.bulk", "elect", "mbarrier.try_wait", "stmatrix", "f32x2"], smem_bytes = 232448, tmem_columns = 512},
  attn.query = {heads = 2, capacity = "tokens", lengths = "q_lens", offsets = "q_offsets", offset = "q_offset"},
  attn.key = {heads = 1, capacity = "keys", lengths = "kv_lens", offsets = "kv_offsets", offset = "kv_offset"},
  attn.schedule = {query_rows = 128, key_rows = 96, lagging = ["load.v", "accumulate"], aliases = [["narrow", "scores"]],
    rings = [{steps = ["load.k", "load.v"], depth = 4, shared = true}, {steps = ["scores", "narrow"], depth = 2, space = "tmem"}],
    roles = [{name = "softmax", warps = 4, steps = ["weights", "narrow", "sum", "totals"]},
             {name = "correction", warps = 4, steps = ["rescale", "finish"]},
             {name = "mma", warps = 1, steps = ["scores", "accumulate"]},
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
