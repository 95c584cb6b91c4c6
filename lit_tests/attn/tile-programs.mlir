// RUN: attnc-opt %s --split-input-file --tile | FileCheck %s
// Each op goes before, in or after the loop by its axes, and each reduction over the streamed axis is a state.

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// What is computed from the queries lies before the loop, from the keys in it, and from a sum after it.
// CHECK-LABEL: @placed
// CHECK:       "tile.load"({{.*}}array = "q"
// CHECK:       math.sin {{.*}}step = "widen.q.0"
// CHECK:       scf.for
// CHECK:       "tile.dot"({{.*}}step = "scores.0"
// CHECK:       "tile.load"({{.*}}array = "v"
// CHECK:       %[[EXP:[^ ]+]] = math.exp {{.*}}step = "widen.v.0"
// CHECK:       arith.select %{{[^ ,)]+}}, %[[EXP]],
// CHECK:       "tile.dot"({{.*}}step = "accumulate.0"
// CHECK:       tile.stream
// CHECK:       math.tanh {{.*}}step = "finish.0"
// CHECK:       "tile.store"({{.*}}array = "out"
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @placed() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %sine = math.sin %q : !queries
    %s = "attn.contract"(%sine, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %exp = math.exp %v : !keys
    %sum = "attn.mix"(%s, %exp) {rounded = "f16"} : (!scores, !keys) -> !queries
    %o = math.tanh %sum : !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!per_query = tensor<?x1xf32, "query">

// A maximum is a state that starts at -inf, and to which keys past the end are -inf. It needs no MMA.
// CHECK-LABEL: @maximum
// CHECK:       %[[INF:[^ ]+]] = arith.constant 0xFF800000
// CHECK:       %[[START:[^ ]+]] = "tile.broadcast"(%[[INF]])
// CHECK:       %[[FINAL:[^ ]+]] = scf.for {{.*}} iter_args(%[[OLD:[^ ,:)]+]] = %[[START]]) -> (tensor<64x4xf32>)
// CHECK:       %[[FILL:[^ ]+]] = arith.constant 0xFF800000
// CHECK:       %[[S:[^ ]+]] = "tile.mask"({{.*}}, %[[FILL]])
// CHECK:       %[[OWN:[^ ]+]] = "tile.reduce"(%[[S]]) {kind = "max"
// CHECK:       arith.maximumf %[[OLD]], %[[OWN]]
// CHECK-NOT:   "tile.dot"
// CHECK:       "tile.reduce"(%[[FINAL]]) {kind = "max", step = "totals.0"}
// CHECK:       "tile.store"({{.*}}array = "top"
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @maximum() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %top = "attn.reduce"(%s) {kind = "max", over = "key"} : (!scores) -> !per_query
    "attn.output"(%top) {array = "top", stored = "f32"} : (!per_query) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// Two softmaxes share one loop and one load. Their steps are told apart by the array that they multiply.
// CHECK-LABEL: @two_softmaxes
// CHECK:       %{{[^ ]+}}:6 = scf.for
// CHECK:       "tile.exp2"({{.*}}step = "weights.0.v"
// CHECK:       "tile.exp2"({{.*}}step = "weights.0.v2"
// CHECK:       %[[V:[^ ]+]] = "tile.load"({{.*}}array = "v"
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[V]], {{.*}}step = "accumulate.0.v"
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[V]], {{.*}}step = "accumulate.0.v2"
// CHECK:       tile.stream
// CHECK:       arith.subf {{.*}}step = "finish.0"} : tensor<64x64xf32>
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @two_softmaxes() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %one = arith.constant 1.0 : f32
    %t = arith.negf %s : !scores
    %p = "attn.softmax"(%s, %one) : (!scores, f32) -> !scores
    %r = "attn.softmax"(%t, %one) : (!scores, f32) -> !scores
    %a = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    %b = "attn.mix"(%r, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    %o = arith.subf %a, %b : !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// A sum of contractions is one chain of MMAs.
// CHECK-LABEL: @two_terms
// CHECK:       %[[FIRST:[^ ]+]] = "tile.dot"({{.*}}step = "scores.0"
// CHECK:       %[[BOTH:[^ ]+]] = "tile.dot"(%{{[^ ,)]+}}, %{{[^ ,)]+}}, %[[FIRST]]) {step = "scores.0"
// CHECK-NOT:   arith.addf
// CHECK:       arith.truncf %[[BOTH]]
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @two_terms() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %t = "attn.contract"(%q, %v) {rounded = "f16"} : (!queries, !keys) -> !scores
    %both = arith.addf %s, %t : !scores
    %o = "attn.mix"(%both, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// With the keys resident, the same tiler streams the queries.
// CHECK-LABEL: @resident_keys
// CHECK:       %[[K:[^ ]+]] = "tile.load"({{.*}}array = "k"{{.*}} -> tensor<32x64xf16>
// CHECK:       scf.for
// CHECK:       %[[Q:[^ ]+]] = "tile.load"({{.*}}array = "q"{{.*}} -> tensor<64x64xf16>
// CHECK:       "tile.dot"(%[[K]], %[[Q]]) {{.*}} -> tensor<32x64xf32>
// CHECK:       tile.stream = {masked = false, rows = 64 : i64}
// CHECK:       resident = "key"
module attributes {
  attn.target = {mma = "wgmma"},
  attn.problem = {resident = "key"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @resident_keys() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %o = "attn.mix"(%s, %q) {rounded = "f16"} : (!scores, !queries) -> !keys
    "attn.output"(%o) {array = "out", stored = "f16"} : (!keys) -> ()
    return
  }
}
