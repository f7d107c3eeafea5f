"""A command's parts, without `main`, which turns errors into exit codes."""

from dg_keras.cli.commands import COMMANDS, config_of


def call(name, *words):
    command = COMMANDS[name]
    return command.function(**command.parse([str(word) for word in words])) or 0


def config_from(*words):
    return config_of(COMMANDS["train"].parse(words))
