// RUN: attnc-opt %s --split-input-file --read-ahead | FileCheck %s

!slot = memref<64x64xf16, {channel = "ring", space = "smem"}>
!rows = tensor<64x1xi32>

// A trip copies from the page that the last one read. Before that it reads the next page, from an entry that
// the last one read, and the entry after that.
// CHECK-LABEL: @pages_of_entries
// CHECK:       %[[PAGE0:[^ ]+]] = "tile.lookup"({{.*}}array = "page_table", eager = true
// CHECK:       %[[ENTRY1:[^ ]+]] = "tile.lookup"({{.*}}array = "indices", eager = true
// CHECK:       scf.for {{.*}} iter_args(%[[PAGE:[^ ]+]] = %[[PAGE0]], %[[ENTRY:[^ ]+]] = %[[ENTRY1]])
// CHECK:       %[[NEXT_PAGE:[^ ]+]] = "tile.lookup"(%[[ENTRY]]) {array = "page_table", eager = true
// CHECK:       %[[NEXT_ENTRY:[^ ]+]] = "tile.lookup"({{.*}}array = "indices", eager = true
// CHECK-NEXT:  %[[SLOT:[^ ]+]] = "pipe.acquire"()
// CHECK-NEXT:  "pipe.gather"(%[[SLOT]], %{{[^ ]+}}, %arg1, %[[PAGE]]) {array = "k", by_lanes = true
// CHECK:       scf.yield %[[NEXT_PAGE]], %[[NEXT_ENTRY]]
// CHECK-NEXT:  tile.stream
module attributes {
  attn.schedule = {prefetch_indices = true},
  attn.key = {page_table = "page_table", lists = {entries = ["indices"]}}
} {
  func.func @pages_of_entries(%n: i32, %valid: tensor<64x1xi1>) {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    scf.for %i = %c0 to %n step %c1 : i32 {
      %places = "tile.broadcast"(%i) : (i32) -> !rows
      %entry = "tile.lookup"(%places) {array = "indices", stored = "i32"} : (!rows) -> !rows
      %page = "tile.lookup"(%entry) {array = "page_table", stored = "i32"} : (!rows) -> !rows
      %slot = "pipe.acquire"() : () -> !slot
      "pipe.gather"(%slot, %c0, %valid, %page) {array = "k", depth = 64} : (!slot, i32, tensor<64x1xi1>, !rows) -> ()
      "pipe.commit"(%slot) : (!slot) -> ()
    } {tile.stream = {rows = 64}}
    return
  }

  // A copy that pipelining took out of the loop shares its rows with those inside.
  // CHECK-LABEL: @peeled
  // CHECK-COUNT-2: by_lanes = true
  func.func @peeled(%n: i32, %valid: tensor<64x1xi1>, %rows: !rows) {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %slot = "pipe.acquire"() : () -> !slot
    "pipe.gather"(%slot, %c0, %valid, %rows) {array = "k", depth = 64} : (!slot, i32, tensor<64x1xi1>, !rows) -> ()
    scf.for %i = %c1 to %n step %c1 : i32 {
      "pipe.gather"(%slot, %c0, %valid, %rows) {array = "k", depth = 64} : (!slot, i32, tensor<64x1xi1>, !rows) -> ()
    } {tile.stream = {rows = 64}}
    return
  }

  // Where the next trip reads is not known before this one ends.
  // CHECK-LABEL: @from_an_earlier_trip
  // CHECK-NOT:   eager
  // CHECK:       return
  func.func @from_an_earlier_trip(%n: i32, %valid: tensor<64x1xi1>, %first: !rows) -> !rows {
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    %last = scf.for %i = %c0 to %n step %c1 iter_args(%before = %first) -> (!rows) : i32 {
      %steps = "tile.broadcast"(%i) : (i32) -> !rows
      %places = arith.addi %before, %steps : !rows
      %page = "tile.lookup"(%places) {array = "page_table", stored = "i32"} : (!rows) -> !rows
      %slot = "pipe.acquire"() : () -> !slot
      "pipe.gather"(%slot, %c0, %valid, %page) {array = "k", depth = 64} : (!slot, i32, tensor<64x1xi1>, !rows) -> ()
      scf.yield %page : !rows
    } {tile.stream = {rows = 64}}
    return %last : !rows
  }
}
