// RUN: attnc-opt %s --split-input-file --tile | FileCheck %s

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// Without a softmax, keys past the end get a weight of zero and nothing is rescaled.
// CHECK-LABEL: @linear
// CHECK-NOT:   "attn.
// CHECK:       "tile.work"(
// CHECK:       %[[Q:[^ ]+]] = "tile.load"({{.*}}array = "q"{{.*}}step = "load.q.0"{{.*}} -> tensor<64x64xf16>
// CHECK:       %[[SUM:[^ ]+]] = scf.for {{.*}} iter_args(%[[OLD:[^ ,:)]+]] =
// CHECK:       %[[K:[^ ]+]] = "tile.load"({{.*}}array = "k"{{.*}}step = "load.k.0"{{.*}} -> tensor<32x64xf16>
// CHECK:       %[[S:[^ ]+]] = "tile.dot"(%[[Q]], %[[K]]) {step = "scores.0", transposed = true}
// CHECK:       %[[INSIDE:[^ ]+]] = arith.cmpi slt, {{.*}} : tensor<1x32xi32>
// CHECK:       %[[KEEP:[^ ]+]] = "tile.broadcast"(%[[INSIDE]])
// CHECK:       %[[W:[^ ]+]] = arith.truncf %[[S]] {step = "narrow.0"}
// CHECK:       %[[ZERO:[^ ]+]] = arith.constant 0.0
// CHECK:       %[[P:[^ ]+]] = "tile.mask"(%[[W]], %[[KEEP]], %[[ZERO]]) {step = "narrow.0"}
// CHECK:       %[[V:[^ ]+]] = "tile.load"({{.*}}array = "v"{{.*}}step = "load.v.0"
// CHECK:       %[[NEW:[^ ]+]] = "tile.dot"(%[[P]], %[[V]], %[[OLD]]) {step = "accumulate.0"}
// CHECK-NEXT:  scf.yield %[[NEW]]
// CHECK-NEXT:  tile.stream = {masked = false, rows = 32 : i64}
// CHECK:       "tile.store"({{.*}}array = "out"{{.*}}step = "finish.0"
// CHECK:       head_blocks = 4 : i64, streamed_bytes = 256 : i64, tokens = 64 : i64
// CHECK-NOT:   "attn.
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 4}, attn.key = {heads = 2},
  attn.schedule = {query_rows = 64, key_rows = 32}
} {
  func.func @linear() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!keep = tensor<?x?xi1, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!per_query = tensor<?x1xf32, "query">

// A softmax carries a maximum and a sum, and rescales the output as the maximum rises.
// A row's threads compare their maxima only if one has passed the threshold.
// CHECK-LABEL: @online
// CHECK:       scf.for {{.*}} iter_args(%[[PEAK:[^ ,:)]+]] = %{{[^ ,)]+}}, %[[TOTAL:[^ ,:)]+]] = %{{[^ ,)]+}}, %[[OUT:[^ ,:)]+]] =
// CHECK:       %[[INF:[^ ]+]] = arith.constant 0xFF800000
// CHECK:       %[[S:[^ ]+]] = "tile.mask"(%{{[^ ,)]+}}, %{{[^ ,)]+}}, %[[INF]])
// CHECK:       %[[OWN:[^ ]+]] = "tile.reduce"(%[[S]]) {kind = "max"{{.*}} -> tensor<64x4xf32>
// CHECK:       "tile.any"
// CHECK:       %[[FOLLOWED:[^ :]+]]:4 = scf.if
// CHECK:       %[[MAX:[^ ]+]] = "tile.reduce"(%[[OWN]]) {kind = "max"
// CHECK:       arith.maximumf %[[PEAK]], %[[MAX]]
// CHECK:       math.exp2
// CHECK:       %[[P:[^ ]+]] = "tile.exp2"({{.*}}polynomial_share = 2.5
// CHECK:       %[[PART:[^ ]+]] = "tile.reduce"(%[[P]]) {kind = "sum", step = "sum.0"}
// CHECK:       math.fma %[[TOTAL]], %{{[^ ,)]+}}, %[[PART]]
// CHECK:       %[[SCALED:[^ ]+]] = "tile.rescale"(%[[OUT]], %[[FOLLOWED]]#3) {rarely = true, step = "rescale.0"}
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %{{[^ ,)]+}}, %[[SCALED]])
// CHECK:       tile.stream = {masked = true
// CHECK:       "tile.store"({{.*}}array = "lse"
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, rescale_threshold = 8.0, polynomial_share = 0.25}
} {
  func.func @online() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %true = arith.constant true
    %keep = "tile.broadcast"(%true) : (i1) -> !keep
    %masked = "attn.mask"(%s, %keep) : (!scores, !keep) -> !scores
    %one = arith.constant 1.0 : f32
    %p = "attn.softmax"(%masked, %one) : (!scores, f32) -> !scores
    %o = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    %lse = "attn.lse"(%p) : (!scores) -> !per_query
    "attn.output"(%lse) {array = "lse", stored = "f32", heads_first = true, optional = true} : (!per_query) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!keep = tensor<?x?xi1, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// A guess finds no maximum unless its sums are too large, or the warp is wary.
// CHECK-LABEL: @guess
// CHECK:       %[[S:[^ ]+]] = "tile.mask"(
// CHECK:       %[[ATTEMPT:[^ :]+]]:4 = scf.if
// CHECK-NOT:   kind = "max"
// CHECK:       %[[SUMS:[^ ]+]] = "tile.reduce"({{.*}}kind = "sum"
// CHECK:       arith.cmpf ole, %[[SUMS]]
// CHECK:       %[[FAILED:[^ ]+]] = llvm.intr.expect %[[ATTEMPT]]#2
// CHECK:       scf.if %[[FAILED]]
// CHECK:       "tile.reduce"(%[[S]]) {kind = "max"
// CHECK:       "tile.exp2"
// CHECK:       scf.yield %[[ATTEMPT]]#0, %[[ATTEMPT]]#1
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, rescale_threshold = 8.0, guess_maximum = true}
} {
  func.func @guess() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %true = arith.constant true
    %keep = "tile.broadcast"(%true) : (i1) -> !keep
    %masked = "attn.mask"(%s, %keep) : (!scores, !keep) -> !scores
    %one = arith.constant 1.0 : f32
    %p = "attn.softmax"(%masked, %one) : (!scores, f32) -> !scores
    %o = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// Row tiles share each paged key tile. Packed heads leave fewer tokens and head blocks.
// A mebibyte holds 2,048 tokens of these keys and values.
// CHECK-LABEL: @row_tiles
// CHECK:       %[[MOST:[^ ]+]] = "tile.argument"() {formula = "2048 // max(1, batch)"}
// CHECK:       %[[IS_SMALL:[^ ]+]] = arith.cmpi sle, %{{[^ ,)]+}}, %[[MOST]]
// CHECK:       %[[Q0:[^ ]+]] = "tile.load"({{.*}}array = "q"{{.*}}heads = 4 : i64, step = "load.q.0"
// CHECK:       %[[Q1:[^ ]+]] = "tile.load"({{.*}}array = "q"{{.*}}heads = 4 : i64, step = "load.q.1"
// CHECK:       %[[K:[^ ]+]] = "tile.load"({{.*}}, %[[IS_SMALL]]) {array = "k"{{.*}}page_size = 16
// CHECK:       "tile.dot"(%[[Q0]], %[[K]]) {step = "scores.0"
// CHECK:       %[[V:[^ ]+]] = "tile.load"({{.*}}array = "v"{{.*}}page_size = 16
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[V]], %{{[^ ,)]+}}) {step = "accumulate.0"}
// CHECK:       "tile.dot"(%[[Q1]], %[[K]]) {step = "scores.1"
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[V]], %{{[^ ,)]+}}) {step = "accumulate.1"}
// CHECK:       head_blocks = 2 : i64{{.*}}tokens = 32 : i64
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 8}, attn.key = {heads = 2, page_table = "page_table", page_size = 16},
  attn.schedule = {query_rows = 64, key_rows = 32, row_tiles = 2, packed_heads = 4, evict_first_mib = 1}
} {
  func.func @row_tiles() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// Two CTAs with MMAs of their own both want every key.
// CHECK-LABEL: @multicast
// CHECK:       "tile.load"({{.*}}array = "k"{{.*}}multicast = true{{.*}} -> tensor<32x64xf16>
// CHECK:       "tile.load"({{.*}}array = "v"{{.*}}multicast = true{{.*}} -> tensor<32x64xf16>
// CHECK:       {ctas = 2 : i64{{.*}}tokens = 128 : i64}
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 64, key_rows = 32, ctas = 2}
} {
  func.func @multicast() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16"} : (!queries) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">
!deep = tensor<?x128xf32, "key">
!deep_out = tensor<?x128xf32, "query">

// A CTA pair shares each MMA, so each CTA loads half of the keys and half of the values' columns.
// CHECK-LABEL: @pair
// CHECK:       %[[K:[^ ]+]] = "tile.load"({{.*}}{array = "k", depth = 64 : i64, step{{.*}} -> tensor<64x64xf16>
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[K]]) {ctas = 2 {{.*}} -> tensor<128x128xf32>
// CHECK:       %[[V:[^ ]+]] = "tile.load"({{.*}}{array = "v", depth = 128 : i64, step{{.*}} -> tensor<128x64xf16>
// CHECK:       "tile.dot"(%{{[^ ,)]+}}, %[[V]], %{{[^ ,)]+}}) {ctas = 2 {{.*}} -> tensor<128x128xf32>
module attributes {
  attn.target = {mma = "tcgen05"},
  attn.query = {heads = 1}, attn.key = {heads = 1},
  attn.schedule = {query_rows = 128, key_rows = 128, ctas = 2}
} {
  func.func @pair() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !deep
    %o = "attn.mix"(%s, %v) {rounded = "f16"} : (!scores, !deep) -> !deep_out
    "attn.output"(%o) {array = "out", stored = "f16"} : (!deep_out) -> ()
    return
  }
}

// -----

!scores = tensor<?x?xf32, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// Split keys go through scratch arrays to a second function, which waits before it reads them.
// CHECK:       "tile.scratch"() {array = "partial_out"
// CHECK:       "tile.scratch"() {array = "partial_max"
// CHECK:       "tile.scratch"() {array = "partial_sum"
// CHECK-LABEL: @split
// CHECK:       ^bb0({{.*}}%arg8: i32):
// CHECK-DAG:   "tile.store"({{.*}}array = "partial_out"
// CHECK-DAG:   "tile.store"({{.*}}array = "partial_max"
// CHECK:       func.func @combine() attributes {{.*}}overlaps = true
// CHECK-NOT:   array = "partial_
// CHECK:       "tile.await_launch"
// CHECK:       array = "partial_out"
// CHECK:       "tile.store"({{.*}}array = "out"
module attributes {
  attn.target = {mma = "wgmma"},
  attn.query = {heads = 1, holder = "q", capacity = "tokens"}, attn.key = {heads = 1, capacity = "keys"},
  attn.schedule = {query_rows = 64, key_rows = 32, split_keys = true}
} {
  func.func @split() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
    %v = "attn.operand"() {array = "v", stored = "f16"} : () -> !keys
    %one = arith.constant 1.0 : f32
    %p = "attn.softmax"(%s, %one) : (!scores, f32) -> !scores
    %o = "attn.mix"(%p, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
    "attn.output"(%o) {array = "out", stored = "f16", partials = ["partial_out", "partial_max", "partial_sum"]} : (!queries) -> ()
    return
  }
}
