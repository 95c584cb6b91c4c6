// RUN: attnc-opt %s --map-tiles | FileCheck %s

!pairs = tensor<?x?xi1, "query,key">
!indices = tensor<?x?xi32, "query,key">

// A function that is launched first fills the map from the condition, and the condition is classed by it.
// CHECK:       "tile.scratch"() {array = "tile_map", may_be_given = true
// CHECK-LABEL: @fill_tile_map
// CHECK-SAME:  if uses_map and not has_tile_map
// CHECK:       %[[STRIP:[^ ]+]] = "tile.lookup"({{.*}}array = "table0"{{.*}} -> tensor<16x64xi1>
// CHECK:       "tile.any"(%[[STRIP]])
// CHECK:       "tile.store"({{.*}}array = "tile_map"
// CHECK-LABEL: @masked
// CHECK:       %[[KEEP:[^ ]+]] = "tile.lookup"({{.*}}array = "table0"
// CHECK:       %[[READ:[^ ]+]] = "tile.lookup"({{.*}}array = "tile_map"
// CHECK:       %[[KINDS:[^ ]+]] = arith.select %{{.*}}, %[[READ]],
// CHECK:       %[[CLASSED:[^ ]+]] = "tile.classed"(%[[KEEP]], %[[KINDS]])
// CHECK:       "attn.output"(%[[CLASSED]])
module attributes {attn.query = {heads = 4}, attn.key = {heads = 2}} {
  func.func @masked() {
    %query = "attn.index"() {of = "query"} : () -> tensor<?x1xi32, "query">
    %key = "attn.index"() {of = "key"} : () -> tensor<1x?xi32, "key">
    %rows = "tile.broadcast"(%query) : (tensor<?x1xi32, "query">) -> !indices
    %columns = "tile.broadcast"(%key) : (tensor<1x?xi32, "key">) -> !indices
    %keep = "tile.lookup"(%rows, %columns) {array = "table0", stored = "bool"} : (!indices, !indices) -> !pairs
    %mapped = "attn.mapped"(%keep) : (!pairs) -> !pairs
    "attn.output"(%mapped) {array = "out", stored = "bool"} : (!pairs) -> ()
    return
  }
}
