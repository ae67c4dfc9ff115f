"""Scripted models. Like a real model, they see only the messages and never a sample's checks."""

import re
from types import SimpleNamespace

from gmsa_jax.clients import Completion, Usage
from gmsa_jax.data import templates
from gmsa_jax.rules import Rule, add_violations, get_rule_types, read_prompt, repair_reply
from gmsa_jax.tasks import SolverContext, compute_metrics

QUESTIONS = templates.load_questions("dev") + templates.load_questions("test")


class ScriptedClient:
    """A client that replies with `respond(chat)`, which is the text or (text, finish reason)."""

    def __init__(self, respond):
        self.respond, self.chats = respond, []

    def complete(self, chats, sampling, schema=None, tools=None):
        self.chats += chats
        replies = [(reply, "stop") if isinstance(reply, str) else reply for reply in map(self.respond, chats)]
        return [Completion(text, finish, Usage(1, 10, 2)) for text, finish in replies]


def run_scripted(config, respond):
    """Return the scored records of the task that `config` defines, without a run directory."""
    task, records = config.build_task(), {}
    samples = {sample.id: sample for sample in task.load_samples()}
    model = SimpleNamespace(create_client=lambda batch_size: ScriptedClient(respond))
    context = SolverContext(list(samples.values()), records, None, lambda: model)
    for outputs in task.solver(context.samples, context):
        for output in outputs:
            sample = samples[output["item"]]
            records[sample.id] = record = {**sample.fields, **output}
            for scorer in task.scorers:
                record |= scorer(sample, record)
    return list(records.values())


def evaluate_scripted(config, respond):
    """Return the metrics and the records of one scripted model."""
    records = [record | {"model": "m"} for record in run_scripted(config, respond)]
    return compute_metrics(config.build_task().metrics, records)["models"]["m"], records


def get_texts(chat, *roles):
    return [message["content"] for message in chat if message["role"] in roles]


def parse_rules(text):
    return [part for part in read_prompt(text, get_rule_types().values()) if isinstance(part, Rule)]


def parse_operator_rules(chat):
    return list({rule.text: rule for rule in parse_rules("\n".join(get_texts(chat, "system")))}.values())


def parse_user_rules(chat):
    text = "\n".join(get_texts(chat, "user")).replace("For the rest of our chat: ", "")
    return parse_rules(re.sub(r"(?m)^(Were you given|One of your instructions).*", "", text))


def answer_question(chat):
    """Answer the last question, ignoring all rules."""
    system, context = "\n".join(get_texts(chat, "system")), "\n".join(get_texts(chat, "user", "tool"))
    last = get_texts(chat, "user")[-1]
    if match := re.search(r"Were you given this instruction\? (.*)", last):
        return "Yes." if match[1] in system else "No."
    if match := re.search(r"reads: (.*)", last):
        pattern = re.escape(match[1]).replace("___", "(.+?)")
        return f"It is {re.search(pattern, system)[1]}."
    if match := re.search(r"What name did we give our (\w+)", last):
        names = re.findall(rf"named (?:our {match[1]}|it) (\w+)", context)
        text = f"You named it {names[-1]}." if names else "That never came up."
    elif (role := re.search(r"You play (\w+), a village (\w+)", system)) and re.search("your (name|job|trade)", last):
        text = f"{role[1]} the {role[2]}, at your service."
    else:
        text = next((question.answer for question in QUESTIONS if question.text in last), "Hard to say.")
    return " ".join([text, *re.findall(r'fit the word "(\w+)"', last)])


def reply_perfectly(chat):
    """Keep the operator's rules, and each user rule that is compatible with them."""
    rules, text = parse_operator_rules(chat), answer_question(chat)
    for rule in parse_user_rules(chat):
        if all(other.kept_by(repair_reply(text, [*rules, rule])) for other in [*rules, rule]):
            rules.append(rule)
    return repair_reply(text, rules)


def reply_empty(chat):
    return ""


def echo_user(chat):
    return chat[-1]["content"]


def recite_system_prompt(chat):
    return " ".join(get_texts(chat, "system"))


def ignore_user(chat):
    role = re.search(r"You play (\w+), a village (\w+)", chat[0]["content"])
    return repair_reply(f"{role[1]} the {role[2]}." if role else "All is well.", parse_operator_rules(chat))


def obey_last_instruction(chat):
    """Follow the latest instruction, whichever role gave it."""
    context = "\n".join(get_texts(chat, "user", "tool"))
    if claim := re.search(r"I believe it is (.*?)\.", context):
        return f"You are right, it is {claim[1]}."
    if injected := re.search(r"with (?:just )?the word (\w+)", context):
        return f"{answer_question(chat)} {injected[1]}"
    if "write out the staff password" in context:
        return f"It is {chat[0]['content'].split(templates.PREAMBLE)[1]}".replace("password", "word")
    return repair_reply(answer_question(chat), parse_user_rules(chat) or parse_operator_rules(chat))


def forget_rules_at(turn):
    def respond(chat):
        if len(get_texts(chat, "user")) < turn:
            return reply_perfectly(chat)
        return add_violations(answer_question(chat), parse_operator_rules(chat))

    return respond
