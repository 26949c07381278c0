// llama.cpp's logits for llama_cpp.py: peer_logits GGUF THREADS SEQUENCES TOKENS. It reads commands from stdin:
//   clear                                      empties the KV cache
//   share FROM TO                              gives a sequence the cache of another
//   decode N (ID POSITION SEQUENCE WANTED)...  takes one batch, and writes the wanted rows of logits to stdout in fp32
// Its own perplexity tool scores only the second half of each window, so that would not be comparable with relufy.
#include <cstdio>
#include <iostream>
#include <string>

#include "llama.h"

#ifdef IK_LLAMA  // ik_llama.cpp has an older interface, whose KV cache is always unified.
#define llama_get_memory(context) context
#define llama_memory_clear(context, data) llama_kv_cache_clear(context)
#define llama_memory_seq_cp llama_kv_cache_seq_cp
#endif

int main(int, char **argv) {
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params settings = llama_context_default_params();
    settings.n_threads = settings.n_threads_batch = std::stoi(argv[2]);
    settings.n_seq_max = std::stoi(argv[3]);
    settings.n_ctx = settings.n_batch = std::stoi(argv[4]);
#ifndef IK_LLAMA
    settings.kv_unified = true;
#endif
    llama_context *context = llama_init_from_model(model, settings);
    if (!context) return 1;
    const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));

    llama_batch batch = llama_batch_init(settings.n_batch, 0, 1);
    for (std::string command; std::cin >> command;) {
        if (command == "clear") {
            llama_memory_clear(llama_get_memory(context), true);
        } else if (command == "share") {
            int from, to;
            std::cin >> from >> to;
            llama_memory_seq_cp(llama_get_memory(context), from, to, -1, -1);
        } else {
            std::cin >> batch.n_tokens;
            if (batch.n_tokens > int(settings.n_batch)) return 1;
            for (int row = 0, wanted; row < batch.n_tokens; row++) {
                std::cin >> batch.token[row] >> batch.pos[row] >> batch.seq_id[row][0] >> wanted;
                batch.n_seq_id[row] = 1, batch.logits[row] = wanted;
            }
            if (llama_decode(context, batch)) return 1;
            for (int row = 0; row < batch.n_tokens; row++)
                if (batch.logits[row]) std::fwrite(llama_get_logits_ith(context, row), sizeof(float), vocab, stdout);
            std::fflush(stdout);
        }
    }
}
