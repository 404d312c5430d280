//! `chat`, from a pipe and in a terminal.

use std::fmt::Write as _;
use std::fs::File;
use std::io::{Read, Write};

use serde_json::json;

use super::*;

fn chat(scratch: &Scratch, arguments: &str, input: impl AsRef<[u8]>) -> Outcome {
    scratch.write("typed.txt", input);
    Outcome::of(scratch.hasten(&format!("chat {arguments}")).stdin(File::open(scratch.path("typed.txt")).unwrap()))
}

/// The user and the assistant in turn.
fn conversation(texts: &[&str]) -> Value {
    let roles = ["user", "assistant"].into_iter().cycle();
    let messages: Value = roles.zip(texts).map(|(role, text)| json!({ "role": role, "content": text })).collect();
    json!({ "messages": messages })
}

/// Trains `out` until it knows these conversations by heart.
fn learn(scratch: &Scratch, arguments: &str, conversations: &[Value]) {
    let mut lines = String::new();
    for conversation in conversations {
        writeln!(lines, "{conversation}").unwrap();
    }
    scratch.write("rows.jsonl", lines);
    scratch.finetune(&format!("{arguments} --data rows.jsonl --output out --max-steps 120 --lr 0.02")).ends(0, &[]);
}

#[test]
fn turn_two_is_what_generate_gives_for_the_same_messages() {
    let scratch = Scratch::new();
    // Sampled tokens depend on the whole prompt, in which a control token's spelling must be text.
    let question = "what is <turn> or </s>";
    for model in ["smollm2 --system Brief. --prefix Q:", "gpt2-lora"] {
        let flags = format!("--model {model} --max-new-tokens 12 --min-new-tokens 12 --temperature 0.7 --top-k 20");
        let outcome = chat(&scratch, &flags, format!("{question}\n/clear\n{question}\n\nand then\n"));
        let stdout = outcome.ends(0, &["cut after 12 tokens (--max-new-tokens)"]).stdout;

        let generate = |texts: &[&str]| {
            scratch.write("asked.jsonl", conversation(texts).to_string());
            let answer = scratch.run(&format!("generate {flags} --input asked.jsonl --json")).json();
            answer["text"][0].as_str().unwrap().trim_end_matches('\u{fffd}').to_owned()
        };
        let trimmed = |text: String| if model == "gpt2-lora" { text.trim_start().to_owned() } else { text };
        let first = trimmed(generate(&[question]));
        let second = trimmed(generate(&[question, &first, "and then"]));
        assert_ne!(first, second);
        assert_eq!(stdout, hasten::torch::printable(&format!("{first}\n{first}\n{second}\n")), "{model}");
    }
}

#[test]
fn an_adapter_remembers_and_its_answers_are_whole_characters_and_no_escapes() {
    let scratch = Scratch::new();
    // The last tokens become bytes: those of the euro sign, and an escape.
    let mut tokenizer: Value = serde_json::from_slice(&scratch.files("smollm2")["tokenizer.json"]).unwrap();
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    for (letter, byte) in [("ô", "<0xE2>"), ("ù", "<0x82>"), ("û", "<0xAC>"), ("œ", "<0x1B>")] {
        let id = vocabulary.remove(letter).unwrap();
        vocabulary.insert(byte.to_owned(), id);
    }
    tokenizer["model"]["byte_fallback"] = true.into();
    tokenizer["decoder"] = json!({ "type": "Sequence", "decoders": [{ "type": "ByteFallback" }, { "type": "Fuse" }] });
    scratch.edited("smollm2", "tokenizer.json", &tokenizer);
    let conversations = [conversation(&["a", "é€€", "b", "\u{1b}[2J"]), conversation(&["b", "no", "c\nd", "yes"])];
    learn(&scratch, "--model edited --lora-rank 8 --lora-modules-to-save lm_head --system Hi", &conversations);
    let typed = "a\r\nb\n/help\n/clear\nb\n\"\"\"\nc\nd\n\"\"\"\n/exit\na\n";
    let outcome =
        chat(&scratch, "--model out", typed).ends(0, &["as the model was trained", "Forget the conversation"]);
    assert_eq!(outcome.stdout, "é€€\n\\u001b[2J\nno\nyes\n");
    assert!(!outcome.stderr.contains("cut"), "{}", outcome.stderr);
}

#[test]
fn the_template_gets_earlier_reasoning_as_reasoning() {
    let scratch = Scratch::new();
    // It marks reasoning with special tokens, and drops that of earlier turns.
    let template = "{% for message in messages %}<turn>\
        {% if message.reasoning_content and loop.last %}<s>{{ message.reasoning_content }}<s>{% endif %}\
        {{ message.content }}</s>{% endfor %}{% if add_generation_prompt %}<turn>{% endif %}";
    scratch.write("reasons.jinja", template);
    let mut messages = conversation(&["a", "yo", "b", "ok"]);
    messages["messages"][1]["reasoning_content"] = "hmmmmmmm".into();
    learn(&scratch, "--model smollm2 --chat-template reasons.jinja", &[messages]);
    // The second prompt fits only without the reasoning.
    let outcome = chat(&scratch, "--model out --max-length 20", "a\nb\n").ends(0, &[]);
    assert_eq!(outcome.stdout, "<s>hmmmmmmm<s>yo\nok\n");
    assert!(!outcome.stderr.contains("outgrown"), "{}", outcome.stderr);
}

#[test]
fn the_oldest_turns_make_room() {
    let scratch = Scratch::new();
    let flags = "--model smollm2 --max-length 48 --max-new-tokens 8 --min-new-tokens 8 --temperature 1";
    let alone = chat(&scratch, flags, "second question\n").ends(0, &[]).stdout;
    let both = chat(&scratch, flags, "first question\nsecond question\n");
    assert!(both.ends(0, &["context of 48 tokens", "loses its oldest turn"]).stdout.ends_with(&alone));
    chat(&scratch, "--model smollm2 --max-length 32 --min-new-tokens 99", "a").ends(0, &["cut where the context"]);
}

#[test]
fn what_cannot_be_a_chat_is_refused() {
    let scratch = Scratch::new();
    chat(&scratch, "--model t5", "hi").refused(&["encoder-decoder", "hasten generate"]);
    chat(&scratch, "--model bert", "hi").refused(&["classifier", "hasten generate"]);
    chat(&scratch, "--model smollm2 --num-beams 2", "hi").refused(&["--num-beams"]);
    chat(&scratch, "--model smollm2", b"caf\xe9").refused(&["not UTF-8"]);
    chat(&scratch, "--model smollm2", "word ".repeat(300)).refused(&["the context holds 256", "--max-length"]);
}

/// The user's side of a terminal.
struct Screen {
    terminal: File,
    unread: String,
}

impl Screen {
    #[track_caller]
    fn wait_for(&mut self, text: &str) {
        while !self.unread.contains(text) {
            let mut bytes = [0; 4096];
            let count = self.terminal.read(&mut bytes).unwrap_or(0);
            assert!(count > 0, "the chat ended before {text:?}:\n{}", self.unread);
            self.unread.push_str(&String::from_utf8_lossy(&bytes[..count]));
        }
        self.unread = self.unread.split_once(text).unwrap().1.to_owned();
    }

    fn type_at_the_prompt(&mut self, keys: &str) {
        // The editor asks for bracketed paste once it reads keys one by one.
        self.wait_for("\x1b[?2004h");
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }
}

#[test]
fn in_a_terminal_lines_can_be_edited_and_ctrl_c_stops_only_the_answer() {
    use rustix::pty::{self, OpenptFlags};
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let users = pty::openpt(flags).unwrap();
    pty::unlockpt(&users).unwrap();
    let programs = File::from(pty::ioctl_tiocgptpeer(&users, flags).unwrap());

    let scratch = Scratch::new();
    let endless =
        "chat --model smollm2 --max-length 100000 --max-new-tokens 90000 --min-new-tokens 90000 --temperature 1";
    let mut command = Command::new("setsid");
    command.args(["--ctty", "--wait", env!("CARGO_BIN_EXE_hasten")]).args(endless.split(' ')).current_dir(&scratch.0);
    command.envs([("HASTEN_DEVICE", "cpu"), ("OMP_NUM_THREADS", "1"), ("TERM", "xterm")]);
    command.stdin(programs.try_clone().unwrap()).stderr(programs).stdout(Stdio::piped());
    let mut process = command.spawn().unwrap();
    drop(command);
    let mut answers = process.stdout.take().unwrap();
    let mut screen = Screen { terminal: users.into(), unread: String::new() };

    // Ctrl-A goes to the start of the line.
    screen.type_at_the_prompt("help\x01/\r");
    screen.wait_for("Forget the conversation");
    screen.type_at_the_prompt("hi\r");
    // The answer streams, long before it ends.
    answers.read_exact(&mut [0; 4]).unwrap();
    screen.terminal.write_all(b"\x03").unwrap();
    screen.wait_for("Stopped.");
    screen.type_at_the_prompt("never mind\x03");
    screen.wait_for("To leave");
    // All of the first answer is in the pipe, so what comes after that is the second.
    let rest = rustix::io::ioctl_fionread(&answers).unwrap();
    screen.type_at_the_prompt("again\r");
    answers.read_exact(&mut vec![0; rest as usize + 4]).unwrap();
    screen.terminal.write_all(b"\x03").unwrap();
    screen.wait_for("Stopped.");
    screen.type_at_the_prompt("\x04");
    assert_eq!(process.wait().unwrap().code(), Some(0));
}
