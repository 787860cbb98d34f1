"""The guest's name service.

Each allowed name gets a synthetic address of its own, so the address that a guest connects to tells which
name it means. No query is ever passed on: the real address is looked up when the guest connects.
"""

import re
from collections.abc import Callable, Container, Iterable
from ipaddress import IPv4Network

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

SYNTHETIC = IPv4Network("198.19.0.0/16")  # set aside for benchmarks, so no real host is there
MOST_NAMES = 4096
LONGEST_QUERY = 1232
_TTL = 60
_HOST = re.compile(r"(?:[a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")


def is_name(text: str) -> bool:
    """Whether it is a host name in lower case, and no spelling of an address."""
    return len(text) <= 253 and bool(_HOST.fullmatch(text)) and not _NUMBER.fullmatch(text.rpartition(".")[2])


class AddressBook:
    """When it is full, the name unused for longest goes, unless it is `lasting`.

    Its address is the last to be given again.
    """

    def __init__(
        self, entries: Iterable[tuple[str, str]] = (), cursor: int = 0, lasting: Container[str] = ()
    ) -> None:
        self.addresses = dict(entries)  # by name, the most recently used last
        self.cursor = cursor
        self.lasting = lasting
        self._names = {address: name for name, address in self.addresses.items()}

    def address(self, name: str) -> str:
        address = self.addresses.pop(name, None) or self._free()
        self.addresses[name], self._names[address] = address, name
        if len(self.addresses) > MOST_NAMES:
            oldest = next(each for each in self.addresses if each not in self.lasting)
            del self._names[self.addresses.pop(oldest)]
        return address

    def name(self, address: str) -> str | None:
        if name := self._names.get(address):
            self.address(name)
        return name

    def _free(self) -> str:
        while True:
            self.cursor = self.cursor % (SYNTHETIC.num_addresses - 2) + 1
            if (address := str(SYNTHETIC[self.cursor])) not in self._names:
                return address


def answer(query: bytes, look_up: Callable[[str], str | None]) -> bytes | None:
    """The reply, if the query deserves one. `look_up` gives the address of an allowed name."""
    try:
        message = dns.message.from_wire(query, question_only=True)
        if message.flags & dns.flags.QR or message.opcode() != dns.opcode.QUERY or len(message.question) != 1:
            return None
    except (dns.exception.DNSException, ValueError):
        return None
    reply = dns.message.make_response(message, recursion_available=True)
    [question] = message.question
    name = question.name.to_text(omit_final_dot=True).lower()  # odd bytes come escaped
    # Programs look up the names of addresses unasked, which is no attempt to reach anything.
    address = None if name.endswith((".in-addr.arpa", ".ip6.arpa")) else look_up(name)
    if address is None:
        reply.set_rcode(dns.rcode.NXDOMAIN)  # after REFUSED, resolvers would ask again
    elif (question.rdclass, question.rdtype) == (dns.rdataclass.IN, dns.rdatatype.A):
        reply.answer.append(dns.rrset.from_text(question.name, _TTL, "IN", "A", address))
    return reply.to_wire()
