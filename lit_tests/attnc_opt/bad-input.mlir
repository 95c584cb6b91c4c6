// Bad input gives a message and a failing status, and no traceback.

// RUN: not attnc-opt %t.absent 2>&1 | FileCheck %s --check-prefix=MISSING --implicit-check-not=Traceback
// MISSING: attnc-opt: cannot read {{.*}}.absent: {{.*}}No such file

// RUN: echo 'func.func @f() { nonsense }' | not attnc-opt 2>&1 | FileCheck %s --check-prefix=SYNTAX --implicit-check-not=Traceback
// SYNTAX: 1:18: custom op 'nonsense' is unknown

// RUN: not attnc-opt %s --vectorize 2>&1 | FileCheck %s --check-prefix=PASS --implicit-check-not=Traceback
// PASS: unrecognized arguments: --vectorize

// RUN: not attnc-opt %s --specialize-warps 2>&1 | FileCheck %s --check-prefix=FIELD --implicit-check-not=Traceback
// FIELD: error: the module's attn.schedule attribute needs the field `roles`

module attributes {attn.schedule = {query_rows = 64}} {
  func.func @no_roles() {
    return
  }
}
