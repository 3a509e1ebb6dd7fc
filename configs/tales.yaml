# A BPE model of twelve books of Indian folk tales, from Project Gutenberg.
data:
  sources:
    # Jataka Tales
    - https://raw.githubusercontent.com/GITenberg/Jataka-tales_62514/2292729eb2a6e1a19492352097547ad070483fe3/62514.txt#sha256=e613238f9d1c6625ebf821ae8fbacf18ce3442632a7f66c33050ac637767a293
    # More Jataka Tales
    - https://raw.githubusercontent.com/GITenberg/More-Jataka-Tales_7518/d0449785814e0aa64352da1c4f55afd440ee63ac/7518.txt#sha256=be5da71b00525bc09f84d9602fc4b7626baf8f960d6f31e8da237f32ef9e5121
    # Indian Fairy Tales
    - https://raw.githubusercontent.com/GITenberg/Indian-Fairy-Tales_7128/41e8ee4933c0bb953b36034fa51a8f35129603c9/7128-0.txt#sha256=9ddc630db8e5deaed5f265afc93e3931691182b5e9f533db9fa763cb0d94bab5
    # Indian Fairy Tales
    - https://raw.githubusercontent.com/GITenberg/Indian-Fairy-Tales_31209/b948af99aa49d971921f55eb6478d79dbe5b81aa/31209-0.txt#sha256=fb6b42d80447784cbff215aa7e57371907e9c6375d80ed1b42042daee129acc5
    # Old Deccan Days
    - https://raw.githubusercontent.com/GITenberg/Old-Deccan-Daysor-Hindoo-Fairy-Legends-Current-in-Southern-India_36696/bed3d2a54fc97fc4535ac5df79bf83168cfa9e2c/36696.txt#sha256=738793f720518201ae0aebf33a25a1917401ecf0e3e977f0d714a6862fcee6d5
    # Folk-Tales of Bengal
    - https://raw.githubusercontent.com/GITenberg/Folk-Tales-of-Bengal_38488/db941a7559a92e76882466ef9655b4b12ce6bb2c/38488.txt#sha256=d4e347bb883798c5dc0c2781c1e1a6f4e14251b9d555eaeb06ca9e573198404a
    # The Talking Thrush
    - https://raw.githubusercontent.com/GITenberg/The-Talking-Thrush-and-Other-Tales-from-India_30635/dc7e52d44ca2b8bcc1006504f11809d15b1dcffe/30635-0.txt#sha256=1f43ca5e5353bcec89c65338408c6e6a5e72f36984bba8d4b33851aecb5d06ef
    # Tales of the Punjab
    - https://raw.githubusercontent.com/GITenberg/Tales-of-the-Punjab-Folklore-of-India_6145/136fb55f286c7c6a9d009178e065a075a7358b36/6145-0.txt#sha256=63bc68c33baa4b707b1d3aafa87b7b5b0afe2c501750edaa716e56e637aaa437
    # Twenty-Two Goblins
    - https://raw.githubusercontent.com/GITenberg/Twenty-Two-Goblins_2290/304164672bdce5089364c66795679638c1c99d4e/2290.txt#sha256=ad80873c8fdf9c2e4b98b2741d124f08b2f9e571a0dba92133dea4c3e5740bfa
    # Folklore of the Santal Parganas
    - https://raw.githubusercontent.com/GITenberg/Folklore-of-the-Santal-Parganas_11938/5899db91f2b00fbff3c50f191cb157a78d9eeec3/11938.txt#sha256=4ef77ab0d57facab7692757381477b41e322d03bdb8990db077da9fe830c3a32
    # Santal Folk Tales
    - https://raw.githubusercontent.com/GITenberg/Santal-Folk-Tales_35060/8ce00ee80c92b67dc94b43bcd0a0e3b6bf17bec7/35060.txt#sha256=a9b46ad70b846ee4abebbd5544ccd5de43e2a4dbc2f48e1f07fa5b39da84724f
    # Tales of the Sun
    - https://raw.githubusercontent.com/GITenberg/Tales-of-the-Sunor-Folklore-of-Southern-India_37002/8e54bb62204e2c81c6794457a81eba30b3546f55/37002.txt#sha256=dc4999d79357166cdfaf9c7b371cabf07a20364c8517afb7af264051e0f8bbf4
  # Folk-Tales of Bengal shares no passages with the other books.
  val_files: ['*38488.txt']
tokenizer: {kind: hf, vocab_size: 8192}
model: {n_layer: 6, n_head: 8, n_embd: 256, block_size: 128, tie_weights: false}
train: {max_steps: 1000, batch_size: 32, lr: 1.0e-3, warmup_steps: 100}
known: {vocab_size: 8192, train_tokens: 1063289, val_tokens: 104538}
