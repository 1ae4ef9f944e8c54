"""American English: the rules in their order, specific before general."""

from normkit.text.spelling.en import abbreviations, calendar, numbers, quantities
from normkit.text.spelling.rules import LIST_MARKER, Grammar

GRAMMAR = Grammar(
    [
        LIST_MARKER,
        *calendar.RULES,
        *quantities.RULES,
        *numbers.RULES,
        *abbreviations.RULES,
    ],
    prefix="(?:[Mm]id|[Pp]re|[Pp]ost|[Ee]arly|[Ll]ate|[Uu]nder|[Oo]ver|[Tt]op)-",
    suffix="['\u2019]s|(?:-[a-z]{2,20}){1,4}|-(?= )",
)
