// RUN: attnc-opt %s --allocate-tmem | FileCheck %s

!a = memref<128x48xf32, {channel = "a", space = "tmem"}>
!b = memref<128x128xf16, {channel = "b", space = "tmem"}>
!folded = memref<64x128xf32, {channel = "c", space = "tmem"}>
!host = memref<128x64xf32, {channel = "host.0", space = "tmem"}>
!guest = memref<128x64xf16, {channel = "guest.0", space = "tmem"}>
!wide = tensor<128x64xf32>
!narrow = tensor<128x64xf16>

// Strides are multiples of 32 columns, and the total is a power of two.
// Two halves share a column, and a tile of 64 rows is folded into 128 lanes.
// CHECK-LABEL: @side_by_side
// CHECK-SAME:  tmem_columns = 256
// CHECK-NEXT:  name = "a", offset = 0 : i64, space = "tmem", stride = 64
// CHECK-NEXT:  name = "b", offset = 128 : i64, space = "tmem", stride = 64
// CHECK-NEXT:  name = "c", offset = 192 : i64, space = "tmem", stride = 64
module attributes {attn.target = {tmem_columns = 512}, attn.schedule = {aliases = [["guest", "host"]]}} {
  func.func @side_by_side() {
    "pipe.channel"() {name = "a", space = "tmem", depth = 2} : () -> ()
    "pipe.channel"() {name = "b", space = "tmem", depth = 1} : () -> ()
    "pipe.channel"() {name = "c", space = "tmem", depth = 1} : () -> ()
    %a = "pipe.acquire"() : () -> !a
    %b = "pipe.acquire"() : () -> !b
    %c = "pipe.acquire"() : () -> !folded
    return
  }

  // The host is read before the guest is written, and the guest before the host is refilled.
  // CHECK-LABEL: @alias
  // CHECK-SAME:  tmem_columns = 64
  // CHECK-NEXT:  name = "host.0", offset = 0 : i64, space = "tmem", stride = 64
  // CHECK-NEXT:  name = "guest.0", offset = 0 : i64, space = "tmem", stride = 64
  func.func @alias(%x: !wide, %y: !narrow, %n: i32) {
    "pipe.channel"() {name = "host.0", space = "tmem", depth = 1} : () -> ()
    "pipe.channel"() {name = "guest.0", space = "tmem", depth = 1} : () -> ()
    %c0 = arith.constant 0 : i32
    %c1 = arith.constant 1 : i32
    "pipe.role"() ({
      scf.for %i = %c0 to %n step %c1 : i32 {
        %host = "pipe.acquire"() : () -> !host
        "pipe.write"(%host, %x) : (!host, !wide) -> ()
        "pipe.commit"(%host) : (!host) -> ()
        %guest = "pipe.wait"() : () -> !guest
        %got = "pipe.read"(%guest) : (!guest) -> !narrow
        "pipe.release"(%guest) : (!guest) -> ()
      }
      gpu.yield
    }) {name = "client", first_warp = 0, warps = 4} : () -> ()
    "pipe.role"() ({
      scf.for %i = %c0 to %n step %c1 : i32 {
        %host = "pipe.wait"() : () -> !host
        %got = "pipe.read"(%host) : (!host) -> !wide
        "pipe.release"(%host) : (!host) -> ()
        %guest = "pipe.acquire"() : () -> !guest
        "pipe.write"(%guest, %y) : (!guest, !narrow) -> ()
        "pipe.commit"(%guest) : (!guest) -> ()
      }
      gpu.yield
    }) {name = "server", first_warp = 4, warps = 4} : () -> ()
    return
  }
}
