// RUN: attnc-opt %s --tile | FileCheck %s

!pairs = tensor<?x?xf32, "query,key">
!queries = tensor<?x128xf32, "query">
!keys = tensor<?x128xf32, "key">

// A scatter of a mix over the resident axis is done in each trip, by pieces that go round the column tiles.
// CHECK-LABEL: @scattered_mix
// CHECK:       scf.for
// CHECK:       %[[W:[^ ]+]] = arith.truncf {{.*}}step = "narrow.0"
// CHECK:       "tile.dot"(%[[W]], {{.*}}left_transposed = true, step = "contribute.0"{{.*}} -> tensor<32x64xf32>
// CHECK:       "tile.scatter"({{.*}}array = "sums"{{.*}}step = "contribute.0"
// CHECK:       "tile.dot"(%[[W]], {{.*}}left_transposed = true, step = "contribute.1"{{.*}} -> tensor<32x64xf32>
// CHECK:       "tile.scatter"({{.*}}array = "sums"{{.*}}step = "contribute.1"
// CHECK:       tile.stream
module attributes {
  attn.target = {mma = "mma_sync"}, attn.problem = {resident = "query"}, attn.query = {heads = 16},
  attn.key = {heads = 1, holder = "k", page_size = 4, lists = {
    entries = ["indices"], counts = ["index_lens"], block = 1, other_block = 1, by_head = false, follow_rows = true
  }},
  attn.schedule = {query_rows = 16, key_rows = 32, packed_heads = 16, column_tiles = 2}
} {
  func.func @scattered_mix() {
    %q = "attn.operand"() {array = "q", stored = "f16"} : () -> !queries
    %k = "attn.operand"() {array = "k", stored = "f16"} : () -> !keys
    %s = "attn.contract"(%q, %k) {rounded = "f16"} : (!queries, !keys) -> !pairs
    %o = "attn.mix"(%s, %q) {rounded = "f16"} : (!pairs, !queries) -> !keys
    %page = "attn.index"() {of = "key_page"} : () -> tensor<1x?xi32, "key">
    "attn.scatter"(%o, %page) {array = "sums", by_rows = true} : (!keys, tensor<1x?xi32, "key">) -> ()
    return
  }
}
