// RUN: attnc-opt %s --extract-masks | FileCheck %s

!scores = tensor<?x?xf32, "query,key">
!keep = tensor<?x?xi1, "query,key">
!queries = tensor<?x64xf32, "query">
!keys = tensor<?x64xf32, "key">

// A choice of -inf before a softmax is a mask.
// CHECK-LABEL: @before_softmax
// CHECK-NOT:   arith.select
// CHECK:       %[[MASKED:[^ ]+]] = "attn.mask"(%arg0, %arg1)
// CHECK-NEXT:  "attn.softmax"(%[[MASKED]], %arg2)
func.func @before_softmax(%x: !scores, %c: !keep, %factor: f32) -> !scores {
  %inf = arith.constant 0xFF800000 : f32
  %fill = "tile.broadcast"(%inf) : (f32) -> !scores
  %y = arith.select %c, %x, %fill : !keep, !scores
  %p = "attn.softmax"(%y, %factor) : (!scores, f32) -> !scores
  return %p : !scores
}

// Nested choices are one mask. The one that hides where its condition holds is inverted.
// CHECK-LABEL: @nested
// CHECK:       %[[NOT:[^ ]+]] = arith.xori %arg2,
// CHECK:       %[[BOTH:[^ ]+]] = arith.andi %[[NOT]], %arg1
// CHECK-NEXT:  %[[MASKED:[^ ]+]] = "attn.mask"(%arg0, %[[BOTH]])
// CHECK-NEXT:  "attn.softmax"(%[[MASKED]],
func.func @nested(%x: !scores, %shown: !keep, %hidden: !keep, %factor: f32) -> !scores {
  %inf = arith.constant 0xFF800000 : f32
  %fill = "tile.broadcast"(%inf) : (f32) -> !scores
  %y = arith.select %shown, %x, %fill : !keep, !scores
  %z = arith.select %hidden, %fill, %y : !keep, !scores
  %p = "attn.softmax"(%z, %factor) : (!scores, f32) -> !scores
  return %p : !scores
}

// Zero hides a key from a mix, but not from a softmax.
// CHECK-LABEL: @zero
// CHECK:       %[[CHOICE:[^ ]+]] = arith.select %arg1, %arg0
// CHECK-NEXT:  "attn.softmax"(%[[CHOICE]],
// CHECK-NEXT:  %[[MASKED:[^ ]+]] = "attn.mask"(%arg0, %arg1)
// CHECK-NEXT:  "attn.mix"(%[[MASKED]], %arg2)
func.func @zero(%x: !scores, %c: !keep, %v: !keys, %factor: f32) -> (!scores, !queries) {
  %zero = arith.constant 0.0 : f32
  %fill = "tile.broadcast"(%zero) : (f32) -> !scores
  %y = arith.select %c, %x, %fill : !keep, !scores
  %p = "attn.softmax"(%y, %factor) : (!scores, f32) -> !scores
  %o = "attn.mix"(%y, %v) {rounded = "f16"} : (!scores, !keys) -> !queries
  return %p, %o : !scores, !queries
}

// A condition on the scores says nothing about a tile before it is computed.
// CHECK-LABEL: @depends_on_scores
// CHECK:       %[[CHOICE:[^ ]+]] = arith.select
// CHECK-NEXT:  "attn.softmax"(%[[CHOICE]],
func.func @depends_on_scores(%k: !keys, %limit: !scores, %factor: f32) -> !scores {
  %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
  %x = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !scores
  %c = arith.cmpf ogt, %x, %limit : !scores
  %inf = arith.constant 0xFF800000 : f32
  %fill = "tile.broadcast"(%inf) : (f32) -> !scores
  %y = arith.select %c, %x, %fill : !keep, !scores
  %p = "attn.softmax"(%y, %factor) : (!scores, f32) -> !scores
  return %p : !scores
}
