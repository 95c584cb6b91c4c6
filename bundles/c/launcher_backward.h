#ifndef attnc_NAME_backward_included
#define attnc_NAME_backward_included

#ifdef __cplusplus
extern "C" {
#endif

/* Gives the size of a backward call's workspace. Addresses may be NULL, and what it writes may be left out. */
attnc_status attnc_NAME_backward_workspace_bytes(const attnc_NAME_kernel *kernel, const attnc_call *call,
                                                 const attnc_gradients *gradients, size_t *bytes,
                                                 attnc_error *error);

/* Queues the backward pass of `call`, whose `out` and `lse` hold its results. The rest is as for a launch. */
attnc_status attnc_NAME_backward(const attnc_NAME_kernel *kernel, const attnc_call *call,
                                 const attnc_gradients *gradients, void *workspace, size_t workspace_bytes,
                                 struct CUstream_st *stream, attnc_error *error);

#ifdef __cplusplus
}
#endif

#endif
