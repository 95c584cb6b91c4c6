// RUN: not attnc-opt %s --split-input-file --allocate-tmem 2>&1 | FileCheck %s

!a = memref<128x128xf32, {channel = "a", space = "tmem"}>
!b = memref<128x256xf32, {channel = "b", space = "tmem"}>

// CHECK:       error: TMEM needs 768 columns; sm_100a has 512
// CHECK-NEXT:  live together: a (2 x 128), b (2 x 256)
// CHECK-NEXT:  help: free 256 columns with fewer row_tiles or key_rows, shallower rings, or an alias
module attributes {attn.target = {name = "sm_100a", tmem_columns = 512}} {
  func.func @too_many() {
    "pipe.channel"() {name = "a", space = "tmem", depth = 2} : () -> ()
    "pipe.channel"() {name = "b", space = "tmem", depth = 2} : () -> ()
    %a = "pipe.acquire"() : () -> !a
    %b = "pipe.acquire"() : () -> !b
    return
  }
}

// -----

// CHECK:       error: b cannot lie over a{{$}}
// CHECK-NEXT:  help: alias rings of one depth in tmem
module attributes {attn.schedule = {aliases = [["b", "a"]]}} {
  func.func @other_depth() {
    "pipe.channel"() {name = "a", space = "tmem", depth = 2} : () -> ()
    "pipe.channel"() {name = "b", space = "tmem", depth = 1} : () -> ()
    return
  }
}

// -----

!a = memref<128x128xf32, {channel = "a", space = "tmem"}>
!tile = tensor<128x128xf32>
!guest = memref<128x128xf32, {channel = "b", space = "tmem"}>

// CHECK:       error: b cannot lie over a: they are live together
// CHECK-NEXT:  help: drop the alias, or order the steps so that b is read before a is refilled
module attributes {attn.schedule = {aliases = [["b", "a"]]}} {
  func.func @live_together(%x: !tile) {
    "pipe.channel"() {name = "a", space = "tmem", depth = 1} : () -> ()
    "pipe.channel"() {name = "b", space = "tmem", depth = 1} : () -> ()
    "pipe.role"() ({
      %a = "pipe.acquire"() : () -> !a
      %b = "pipe.acquire"() : () -> !guest
      "pipe.write"(%a, %x) : (!a, !tile) -> ()
      "pipe.write"(%b, %x) : (!guest, !tile) -> ()
      %clobbered = "pipe.read"(%a) : (!a) -> !tile
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 4} : () -> ()
    return
  }
}

// -----

!a = memref<128x128xf32, {channel = "a", space = "tmem"}>
!tile = tensor<128x128xf32>
!guest = memref<128x128xf32, {channel = "b", space = "tmem"}>

// CHECK:       error: b cannot lie over a: they are live together
module attributes {attn.schedule = {aliases = [["b", "a"]]}} {
  func.func @read_again_in_else(%x: !tile, %c: i1) {
    "pipe.channel"() {name = "a", space = "tmem", depth = 1} : () -> ()
    "pipe.channel"() {name = "b", space = "tmem", depth = 1} : () -> ()
    "pipe.role"() ({
      %a = "pipe.acquire"() : () -> !a
      %b = "pipe.acquire"() : () -> !guest
      "pipe.write"(%a, %x) : (!a, !tile) -> ()
      "pipe.write"(%b, %x) : (!guest, !tile) -> ()
      scf.if %c {
      } else {
        %clobbered = "pipe.read"(%a) : (!a) -> !tile
      }
      gpu.yield
    }) {name = "all", first_warp = 0, warps = 4} : () -> ()
    return
  }
}
