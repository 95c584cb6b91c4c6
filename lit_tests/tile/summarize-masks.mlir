// RUN: attnc-opt %s --split-input-file --summarize-masks | FileCheck %s

!data = tensor<64x64xf32>
!keep = tensor<64x64xi1>
!grid = tensor<64x64xi32>
!per_row = tensor<64x1xi32>

// A vector over rows is reduced in the plan step, over the rows of both CTAs.
// CHECK-LABEL: @rows
// CHECK:       %[[OWN:[^ ]+]] = "tile.lookup"({{.*}} -> tensor<64x1xi32>
// CHECK:       %[[ALL:[^ ]+]] = "tile.lookup"({{.*}} -> tensor<128x1xi32>
// CHECK:       %[[LOW:[^ ]+]] = "tile.reduce"(%[[ALL]]) {kind = "min", step = "plan"}
// CHECK:       %[[HIGH:[^ ]+]] = "tile.reduce"(%[[ALL]]) {kind = "max", step = "plan"}
// CHECK:       %[[BOUNDED:[^ ]+]] = "tile.bounded"(%[[OWN]], %[[LOW]], %[[HIGH]])
// CHECK:       scf.for
// CHECK:       "tile.broadcast"(%[[BOUNDED]])
func.func @rows(%x: !data, %limit: !grid, %fill: f32, %n: i32) {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  "tile.work"() ({
  ^bb0(%batch: i32, %head: i32, %block: i32):
    %row = "tile.iota"() {ctas = 2} : () -> !per_row
    %group = "tile.lookup"(%row) {array = "groups", stored = "i32"} : (!per_row) -> !per_row
    %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x) -> (!data) : i32 {
      %wide = "tile.broadcast"(%group) : (!per_row) -> !grid
      %keep = arith.cmpi eq, %wide, %limit : !grid
      %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
      scf.yield %new : !data
    } {tile.stream = {rows = 64, masked = true}}
    gpu.yield %r : !data
  }) {head_blocks = 4, tokens = 64, streamed_bytes = 256, ctas = 2} : () -> ()
  return
}

// -----

!data = tensor<64x64xf32>
!keep = tensor<64x64xi1>
!grid = tensor<64x64xi32>
!per_column = tensor<1x64xi32>

// A vector over keys is reduced by an earlier function. It is the same for all heads, so one serves.
// CHECK:       "tile.scratch"() {array = "summary0", sizes = ["batch", "1", "2", "max(1, cdiv(page_table_size1 * 16, 64))"]
// CHECK-LABEL: @fill_summary0
// CHECK:       %[[VECTOR:[^ ]+]] = "tile.lookup"({{.*}}array = "groups"
// CHECK:       "tile.reduce"(%[[VECTOR]]) {kind = "min"}
// CHECK:       "tile.reduce"(%[[VECTOR]]) {kind = "max"}
// CHECK-COUNT-2: "tile.store"({{.*}}array = "summary0"
// CHECK-LABEL: @keys
// CHECK:       scf.for %[[I:[^ ,:)]+]] =
// CHECK:       %[[GROUP:[^ ]+]] = "tile.lookup"({{.*}}array = "groups"
// CHECK:       %[[LOW:[^ ]+]] = "tile.lookup"({{.*}}, %[[I]]) {array = "summary0"
// CHECK:       %[[HIGH:[^ ]+]] = "tile.lookup"({{.*}}, %[[I]]) {array = "summary0"
// CHECK:       %[[BOUNDED:[^ ]+]] = "tile.bounded"(%[[GROUP]], %[[LOW]], %[[HIGH]])
// CHECK:       "tile.broadcast"(%[[BOUNDED]])
module attributes {attn.key = {capacity = "page_table_size1 * 16"}} {
  func.func @keys(%x: !data, %limit: !grid, %fill: f32, %n: i32) {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32):
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x) -> (!data) : i32 {
        %first = "tile.broadcast"(%i) : (i32) -> !per_column
        %iota = "tile.iota"() : () -> !per_column
        %key = arith.addi %first, %iota : !per_column
        %group = "tile.lookup"(%key) {array = "groups", stored = "i32"} : (!per_column) -> !per_column
        %wide = "tile.broadcast"(%group) : (!per_column) -> !grid
        %keep = arith.cmpi eq, %wide, %limit : !grid
        %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
        scf.yield %new : !data
      } {tile.stream = {rows = 64, masked = true}}
      gpu.yield %r : !data
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }

  // Interval arithmetic sees through sums of positions, so they need no summary.
  // CHECK-NOT:   @fill_
  // CHECK-LABEL: @transparent
  // CHECK-NOT:   "tile.bounded"
  func.func @transparent(%x: !data, %limit: !grid, %fill: f32, %n: i32) {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    "tile.work"() ({
    ^bb0(%batch: i32, %head: i32, %block: i32):
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%old = %x) -> (!data) : i32 {
        %key = "tile.iota"() : () -> !per_column
        %twice = arith.addi %key, %key : !per_column
        %wide = "tile.broadcast"(%twice) : (!per_column) -> !grid
        %keep = arith.cmpi eq, %wide, %limit : !grid
        %new = "tile.mask"(%old, %keep, %fill) : (!data, !keep, f32) -> !data
        scf.yield %new : !data
      } {tile.stream = {rows = 64, masked = true}}
      gpu.yield %r : !data
    }) {head_blocks = 4, tokens = 64, streamed_bytes = 256} : () -> ()
    return
  }
}
