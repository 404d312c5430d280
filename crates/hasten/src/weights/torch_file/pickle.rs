//! Python's pickle machine, for the binary protocols and the objects of [`super::objects`].

use std::collections::HashMap;

use safetensors::Dtype;

use super::Parsed;
use super::cursor::Cursor;
use super::objects::{Function, Heap, Object};

/// Bounds time and memory. A tensor takes about thirty.
const MAX_STEPS: usize = 2_000_000;
const DAMAGED: &str = "its pickle is damaged";

/// Opcodes, as Python's `pickletools` names them.
mod op {
    pub(super) const MARK: u8 = b'(';
    pub(super) const EMPTY_TUPLE: u8 = b')';
    pub(super) const STOP: u8 = b'.';
    pub(super) const BINFLOAT: u8 = b'G';
    pub(super) const BININT: u8 = b'J';
    pub(super) const BININT1: u8 = b'K';
    pub(super) const BININT2: u8 = b'M';
    pub(super) const NONE: u8 = b'N';
    pub(super) const BINPERSID: u8 = b'Q';
    pub(super) const REDUCE: u8 = b'R';
    pub(super) const BINSTRING: u8 = b'T';
    pub(super) const SHORT_BINSTRING: u8 = b'U';
    pub(super) const BINUNICODE: u8 = b'X';
    pub(super) const EMPTY_LIST: u8 = b']';
    pub(super) const APPEND: u8 = b'a';
    pub(super) const BUILD: u8 = b'b';
    pub(super) const GLOBAL: u8 = b'c';
    pub(super) const APPENDS: u8 = b'e';
    pub(super) const BINGET: u8 = b'h';
    pub(super) const LONG_BINGET: u8 = b'j';
    pub(super) const BINPUT: u8 = b'q';
    pub(super) const LONG_BINPUT: u8 = b'r';
    pub(super) const SETITEM: u8 = b's';
    pub(super) const TUPLE: u8 = b't';
    pub(super) const SETITEMS: u8 = b'u';
    pub(super) const EMPTY_DICT: u8 = b'}';
    pub(super) const PROTO: u8 = 0x80;
    pub(super) const TUPLE1: u8 = 0x85;
    pub(super) const TUPLE3: u8 = 0x87;
    pub(super) const NEWTRUE: u8 = 0x88;
    pub(super) const NEWFALSE: u8 = 0x89;
    pub(super) const LONG1: u8 = 0x8a;
    pub(super) const SHORT_BINUNICODE: u8 = 0x8c;
    pub(super) const STACK_GLOBAL: u8 = 0x93;
    pub(super) const MEMOIZE: u8 = 0x94;
    pub(super) const FRAME: u8 = 0x95;
}

pub(super) struct Pickle<'a> {
    pub(super) root: Object<'a>,
    pub(super) heap: Heap<'a>,
    /// The type of each storage that the pickle mentions, by key.
    pub(super) storages: HashMap<&'a str, Dtype>,
}

#[derive(Default)]
struct Unpickler<'a> {
    stack: Vec<Object<'a>>,
    marks: Vec<usize>,
    memo: HashMap<usize, Object<'a>>,
    heap: Heap<'a>,
    storages: HashMap<&'a str, Dtype>,
    steps: usize,
}

/// Reads one pickle, and leaves `input` after it.
pub(super) fn read<'a>(input: &mut Cursor<'a>) -> Parsed<Pickle<'a>> {
    let mut unpickler = Unpickler::default();
    while unpickler.steps < MAX_STEPS {
        unpickler.steps += 1;
        match input.take(1)?[0] {
            op::STOP => {
                return Ok(Pickle { root: unpickler.pop()?, heap: unpickler.heap, storages: unpickler.storages });
            }
            opcode => {
                let made = unpickler.step(opcode, input)?;
                unpickler.stack.extend(made);
            }
        }
    }
    Err(format!("its pickle takes more than {MAX_STEPS} steps").into())
}

impl<'a> Unpickler<'a> {
    /// Gives the object to push, if there is one.
    fn step(&mut self, opcode: u8, input: &mut Cursor<'a>) -> Parsed<Option<Object<'a>>> {
        Ok(Some(match opcode {
            op::PROTO => {
                input.skip(1)?;
                return Ok(None);
            }
            op::FRAME => {
                input.skip(8)?;
                return Ok(None);
            }
            op::MARK => {
                self.marks.push(self.stack.len());
                return Ok(None);
            }
            // The only state is a dictionary's `_metadata`, which holds the versions of modules.
            op::BUILD => {
                self.pop()?;
                return Ok(None);
            }

            op::NONE => Object::None,
            op::NEWTRUE | op::NEWFALSE => Object::Other,
            op::BINFLOAT => {
                input.skip(8)?;
                Object::Other
            }
            op::BININT1 => Object::Size(input.number(1)?),
            op::BININT2 => Object::Size(input.number(2)?),
            op::BININT => Object::integer(input.take(4)?),
            op::LONG1 => Object::integer(input.counted(1)?),
            op::SHORT_BINSTRING | op::SHORT_BINUNICODE => Object::text(input.counted(1)?),
            op::BINSTRING | op::BINUNICODE => Object::text(input.counted(4)?),

            op::EMPTY_DICT => Object::Dictionary(self.allocate(Vec::new())),
            op::EMPTY_TUPLE | op::EMPTY_LIST => self.sequence(0)?,
            op::TUPLE1..=op::TUPLE3 => self.sequence(usize::from(opcode - op::TUPLE1) + 1)?,
            op::TUPLE => {
                let count = self.pop_mark()?;
                self.sequence(count)?
            }
            op::APPEND => self.extend(1)?,
            op::SETITEM => self.extend(2)?,
            op::APPENDS | op::SETITEMS => {
                let count = self.pop_mark()?;
                self.extend(count)?
            }

            op::BINPUT => self.memoize(input.number(1)?)?,
            op::LONG_BINPUT => self.memoize(input.number(4)?)?,
            op::MEMOIZE => self.memoize(self.memo.len())?,
            op::BINGET => *self.memo.get(&input.number(1)?).ok_or(DAMAGED)?,
            op::LONG_BINGET => *self.memo.get(&input.number(4)?).ok_or(DAMAGED)?,

            op::GLOBAL => Object::global(Object::text(input.line()?), Object::text(input.line()?))?,
            op::STACK_GLOBAL => {
                let name = self.pop()?;
                let module = self.pop()?;
                Object::global(module, name)?
            }
            op::REDUCE => self.reduce()?,
            op::BINPERSID => self.storage()?,
            _ => return Err(format!("its pickle has the instruction {opcode:#04x}, which weights do not need").into()),
        }))
    }

    fn pop(&mut self) -> Parsed<Object<'a>> {
        Ok(self.stack.pop().ok_or(DAMAGED)?)
    }

    fn pop_many(&mut self, count: usize) -> Parsed<Vec<Object<'a>>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(DAMAGED)?))
    }

    /// The number of objects above the last mark, which is removed.
    fn pop_mark(&mut self) -> Parsed<usize> {
        Ok(self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark)).ok_or(DAMAGED)?)
    }

    fn allocate(&mut self, items: Vec<Object<'a>>) -> usize {
        self.heap.push(items);
        self.heap.len() - 1
    }

    fn sequence(&mut self, count: usize) -> Parsed<Object<'a>> {
        let items = self.pop_many(count)?;
        Ok(Object::Sequence(self.allocate(items)))
    }

    fn extend(&mut self, count: usize) -> Parsed<Object<'a>> {
        let items = self.pop_many(count)?;
        let container = self.pop()?;
        let (Object::Sequence(index) | Object::Dictionary(index)) = container else { return Err(DAMAGED.into()) };
        self.heap[index].extend(items);
        Ok(container)
    }

    fn memoize(&mut self, key: usize) -> Parsed<Object<'a>> {
        let object = self.pop()?;
        self.memo.insert(key, object);
        Ok(object)
    }

    fn reduce(&mut self) -> Parsed<Object<'a>> {
        let (Object::Sequence(arguments), Object::Function(function)) = (self.pop()?, self.pop()?) else {
            return Err(DAMAGED.into());
        };
        match (function, &self.heap[arguments][..]) {
            (Function::RebuildTensor, _) => Ok(Object::Tensor(arguments)),
            (Function::RebuildParameter, &[tensor, ..]) => Ok(tensor),
            (Function::OrderedDict, []) => Ok(Object::Dictionary(self.allocate(Vec::new()))),
            // Python 2 passed the entries as a list of pairs.
            (Function::OrderedDict, &[pairs]) => {
                let mut items = Vec::new();
                for pair in pairs.items(&self.heap)? {
                    items.extend(pair.items(&self.heap)?.first_chunk::<2>().ok_or(DAMAGED)?);
                }
                self.steps += items.len();
                Ok(Object::Dictionary(self.allocate(items)))
            }
            _ => Err(DAMAGED.into()),
        }
    }

    /// PyTorch's persistent id: "storage", type, key, device, length, and in the legacy format a view that is unused.
    fn storage(&mut self) -> Parsed<Object<'a>> {
        use Object::{StorageType, Text};
        let (&[Text("storage"), StorageType(dtype), Text(key), _, _]
        | &[Text("storage"), StorageType(dtype), Text(key), _, _, Object::None]) = self.pop()?.items(&self.heap)?
        else {
            return Err("its pickle refers to something other than a whole storage".into());
        };
        self.storages.entry(key).or_insert(dtype);
        Ok(Object::Storage(key, dtype))
    }
}
