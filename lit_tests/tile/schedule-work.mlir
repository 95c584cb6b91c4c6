// RUN: attnc-opt %s --split-input-file --schedule-work | FileCheck %s

// Each CTA starts at its own number, and goes on while its item belongs to a sequence.
// CHECK-LABEL: @static
// CHECK-SAME:  grid = ["max(1, min(sm_count // 1, batch * cdiv(tokens, 64) * 4)) * 1"]
// CHECK:       %[[CTA:[^ ]+]] = nvvm.read.ptx.sreg.ctaid.x
// CHECK:       scf.while (%{{[^ ,)]+}} = %[[CTA]],
// CHECK:       %[[SEQUENCES:[^ ]+]] = "tile.argument"() {formula = "batch"}
// CHECK:       %[[MORE:[^ ]+]] = arith.cmpi slt, %{{[^ ,)]+}}, %[[SEQUENCES]] {step = "plan"}
// CHECK:       scf.condition(%[[MORE]])
// CHECK:       %[[NUMBER:[^ ]+]] = arith.subi
// CHECK:       %[[TILES:[^ ]+]] = arith.divui %{{[^ ,)]+}}, %c64_i32
// CHECK:       %[[HEAD:[^ ]+]] = arith.divui %[[NUMBER]], %[[TILES]] {step = "plan"}
// CHECK:       %[[BLOCK:[^ ]+]] = arith.remui %[[NUMBER]], %[[TILES]] {step = "plan"}
// CHECK:       "tile.store"(%[[BLOCK]], %{{[^ ,)]+}}, %{{[^ ,)]+}}, %[[HEAD]])
// CHECK-NOT:   "tile.claim"
// CHECK-NOT:   "tile.work"
// CHECK:       return
module attributes {attn.query = {capacity = "tokens"}, attn.schedule = {work_queue = "static", tile_order = "by_head"}} {
  func.func @static(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32):
      "tile.store"(%block, %valid, %batch, %head) {array = "seen"} : (i32, i1, i32, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }
}

// -----

// A dynamic queue claims items from a counter, once that is cleared. A short sequence alone needs none for
// its second wave. Heavy first, query tiles count down.
// CHECK:       "tile.scratch"() {array = "claimed"{{.*}}needed_if = [[WAVES:".1 if .batch . cdiv.tokens, 64. . 4 > sm_count // 1 . .2 if batch == 1 and keys <= 2048 else 1.. else 0."]]
// CHECK:       @clear_claimed() attributes {grid = {{.}}[[WAVES]]{{.}}}
// CHECK:       "tile.store"(%c0_i32{{.*}}array = "claimed"
// CHECK-LABEL: @dynamic
// CHECK-SAME:  overlaps = true
// CHECK:       "tile.argument"() {formula = "l2_bytes // {{[0-9]+}}"}
// CHECK:       %[[ORDER:[^ :]+]]:2 = scf.if
// CHECK:       } else {
// CHECK:       %[[LAST:[^ ]+]] = arith.subi %{{[^ ,:)]+}}, %c1_i32
// CHECK:       %[[BLOCK:[^ ]+]] = arith.subi %[[LAST]], %[[ORDER]]#1
// CHECK:       "tile.store"(%[[BLOCK]],
// CHECK:       %[[CTAS:[^ ]+]] = nvvm.read.ptx.sreg.nctaid.x
// CHECK:       "tile.await_launch"
// CHECK-NEXT:  %[[CLAIMED:[^ ]+]] = "tile.claim"() {array = "claimed"}
// CHECK-NEXT:  arith.addi %[[CLAIMED]], %[[CTAS]]
module attributes {
  attn.schedule = {work_queue = "dynamic", tile_order = "heavy_first"},
  attn.query = {capacity = "tokens"}, attn.key = {heads = 2, capacity = "keys"}
} {
  func.func @dynamic(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32):
      "tile.store"(%block, %valid, %batch, %head) {array = "seen"} : (i32, i1, i32, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }
}

// -----

// Both CTAs of a cluster take the same item.
// CHECK-LABEL: @cluster
// CHECK-SAME:  cluster = 2 : i64, grid = ["max(1, min(sm_count // 2, {{.*}})) * 2"]
// CHECK:       %[[CTA:[^ ]+]] = nvvm.read.ptx.sreg.ctaid.x
// CHECK:       %[[ITEM:[^ ]+]] = arith.divui %[[CTA]], %c2_i32
// CHECK:       scf.while (%{{[^ ,)]+}} = %[[ITEM]],
module attributes {attn.query = {capacity = "tokens"}} {
  func.func @cluster(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32):
      "tile.store"(%block, %valid, %batch, %head) {array = "seen"} : (i32, i1, i32, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256, ctas = 2} : () -> ()
    return
  }
}

// -----

// Only the device knows a ragged sequence's items, so a warp adds them up.
// CHECK-LABEL: @ragged
// CHECK-SAME:  min(tokens, tokens // 64 + batch) * 4
// CHECK:       scf.while
// CHECK:       "tile.sequence"({{.*}}axis = "query", field = "rows"
// CHECK:       nvvm.shfl.sync up
// CHECK:       %[[PASSED:[^ ]+]] = nvvm.vote.sync ballot
// CHECK:       math.ctpop %[[PASSED]]
module attributes {attn.query = {capacity = "tokens", starts = "cu_seqlens_q"}} {
  func.func @ragged(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32):
      "tile.store"(%block, %valid, %batch, %head) {array = "seen"} : (i32, i1, i32, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }
}

// -----

// The number of splits follows from the lengths, unless the call gives it.
// CHECK-LABEL: @splits
// CHECK-SAME:  num_splits
// CHECK:       "tile.sequence"{{.*}}axis = "key", field = "length"
// CHECK:       } do {
// CHECK:       "tile.argument"() {formula = "num_splits"}
// CHECK:       "tile.store"({{.*}}array = "seen"
module attributes {attn.query = {heads = 4, holder = "q", capacity = "tokens"}, attn.key = {heads = 2, capacity = "keys"}} {
  func.func @splits(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32, %split: i32, %splits: i32, %partial: i32,
         %start: i32, %end: i32, %sections: i32):
      "tile.store"(%splits, %valid, %split) {array = "seen"} : (i32, i1, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }
}

// -----

// With a `share_gap`, the lengths decide whether CTAs take equal shares. The host says only that they may.
// CHECK-LABEL: @shares
// CHECK:       "tile.argument"() {formula = "1 if (num_splits == 0 and batch > 1
// CHECK:       scf.if
// CHECK:       } do {
// CHECK:       "tile.store"({{.*}}array = "seen"
module attributes {
  attn.query = {heads = 4, holder = "q", capacity = "tokens"}, attn.key = {heads = 2, capacity = "keys"},
  attn.schedule = {key_rows = 64, share_gap = 1}
} {
  func.func @shares(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32, %split: i32, %splits: i32, %partial: i32,
         %start: i32, %end: i32, %sections: i32):
      "tile.store"(%start, %valid, %split) {array = "seen"} : (i32, i1, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }
}

// -----

// A CTA's number gives its item and its split, with no look at any sequence's keys.
// CHECK-LABEL: @cluster_splits
// CHECK-SAME:  cluster_sizes = {chosen = "(2 if (num_splits or min(sm_count // {{.*}}, keys // 128)) >= 2 else 1)", most = 2 : i64}
// CHECK:       %[[CTA:[^ ]+]] = nvvm.read.ptx.sreg.ctaid.x
// CHECK:       %[[SPLITS:[^ ]+]] = arith.shli
// CHECK:       %[[SPLIT:[^ ]+]] = arith.andi %[[CTA]],
// CHECK-NOT:   axis = "key"
// CHECK:       "tile.store"(%[[SPLITS]], %{{[^ ,)]+}}, %[[SPLIT]])
module attributes {
  attn.query = {capacity = "tokens"}, attn.key = {capacity = "keys"}, attn.schedule = {work_queue = "none"}
} {
  func.func @cluster_splits(%valid: i1) {
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32, %split: i32, %splits: i32, %partial: i32,
         %start: i32, %end: i32, %sections: i32):
      "tile.store"(%splits, %valid, %split) {array = "seen"} : (i32, i1, i32) -> ()
      gpu.yield
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256, cluster_splits = 2} : () -> ()
    return
  }
}
