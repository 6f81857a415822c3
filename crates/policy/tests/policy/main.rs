mod coverage;
mod documents;
mod fails_closed;
mod matching;
mod paths;
mod selection;
mod support;
mod tokens;
