// llama.cpp's own summed loss on windows of token ids, read from stdin: peer_loss GGUF THREADS WINDOW.
// Its perplexity tool scores only the second half of each window, so its figures would not be comparable with relufy's.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <string>

#include "llama.h"

int main(int, char **argv) {
    const int window = std::stoi(argv[3]);
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = window;
    settings.n_threads = settings.n_threads_batch = std::stoi(argv[2]);
    llama_context *context = llama_init_from_model(model, settings);
    const int vocab = llama_vocab_n_tokens(llama_model_get_vocab(model));

    llama_batch batch = llama_batch_init(window, 0, 1);
    double loss = 0;
    for (int at = 0; std::cin >> batch.token[at]; at = (at + 1) % window) {
        batch.pos[at] = at, batch.n_seq_id[at] = 1, batch.seq_id[at][0] = 0, batch.logits[at] = true;
        if ((batch.n_tokens = at + 1) < window) continue;
        llama_memory_clear(llama_get_memory(context), true);
        if (llama_decode(context, batch)) return 1;
        for (int token = 1; token < window; token++) {
            const float *logits = llama_get_logits_ith(context, token - 1);
            const float largest = *std::max_element(logits, logits + vocab);
            double mass = 0;
            for (int id = 0; id < vocab; id++) mass += std::exp(logits[id] - largest);
            loss += std::log(mass) + largest - logits[batch.token[token]];
        }
    }
    std::cout << std::to_string(loss) << '\n';
}
