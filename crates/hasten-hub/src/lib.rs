//! Model files from the Hugging Face Hub or a folder, with their tokenizers and chat templates.
