// RUN: attnc-opt %s --split-input-file --share-claims | FileCheck %s

// Both CTAs expect the number, and both read it from the slot. Two claims share one channel.
// CHECK-LABEL: @pair
// CHECK:       "pipe.channel"() {depth = 1 : i64, name = "claim", space = "smem"}
// CHECK-NOT:   "pipe.channel"
// CHECK:       %[[FREE:.*]] = "pipe.acquire"
// CHECK-NEXT:  "pipe.expect_bytes"(%[[FREE]]) {size = 4 : i64}
// CHECK:       scf.if
// CHECK-NEXT:  %[[CLAIMED:.*]] = "tile.claim"() {array = "long"}
// CHECK-NEXT:  "pipe.multicast"(%[[FREE]], %[[CLAIMED]])
// CHECK:       %[[FULL:.*]] = "pipe.wait"
// CHECK-NEXT:  %[[FIRST:.*]] = "pipe.read"(%[[FULL]])
// CHECK-NEXT:  "pipe.release"(%[[FULL]])
// CHECK:       "tile.claim"() {array = "short"}
// CHECK:       %[[SECOND:.*]] = "pipe.read"
// CHECK:       arith.addi %[[FIRST]], %[[SECOND]]
func.func @pair() attributes {cluster = 2} {
  "pipe.role"() ({
    %first = "tile.claim"() {array = "long"} : () -> i32
    %second = "tile.claim"() {array = "short"} : () -> i32
    %sum = arith.addi %first, %second : i32
    gpu.yield
  }) {name = "plan", first_warp = 0, warps = 1} : () -> ()
  return
}

// -----

// CHECK-LABEL: @alone
// CHECK-NOT:   "pipe.channel"
// CHECK:       "tile.claim"
// CHECK-NOT:   "pipe.multicast"
func.func @alone() {
  "pipe.role"() ({
    %item = "tile.claim"() {array = "claimed"} : () -> i32
    gpu.yield
  }) {name = "plan", first_warp = 0, warps = 1} : () -> ()
  return
}
