#ifndef attnc_NAME_included
#define attnc_NAME_included

#ifdef __cplusplus
extern "C" {
#endif

/* The kernel, loaded in one CUDA context. It never changes, so any number of threads may use it at once. */
typedef struct attnc_NAME_kernel attnc_NAME_kernel;

/* Loads the kernel in the calling thread's current context. Call it outside of graph capture. */
attnc_status attnc_NAME_open(attnc_NAME_kernel **kernel, attnc_error *error);

/* Gives the size of the workspace for `call`. Arrays' addresses may be NULL, and `out` may be left out. */
attnc_status attnc_NAME_workspace_bytes(const attnc_NAME_kernel *kernel, const attnc_call *call,
                                        size_t *bytes, attnc_error *error);

/* Queues the call on `stream`. It neither waits nor allocates, so a graph can capture it.
 * `workspace` is GPU memory of any content and alignment, which serves one running call at a time. */
attnc_status attnc_NAME_launch(const attnc_NAME_kernel *kernel, const attnc_call *call, void *workspace,
                               size_t workspace_bytes, struct CUstream_st *stream, attnc_error *error);

/* Call it when the launches have ended and no graph holds one, and before the context is destroyed. */
void attnc_NAME_close(attnc_NAME_kernel *kernel);

#ifdef __cplusplus
}
#endif

#endif
