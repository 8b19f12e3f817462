"""What a model is given to read and to continue."""

# Prose and code of an ordinary kind, written for this check so that no model has it by heart.
PASSAGE = """\
A small library in a coastal town lends tools as well as books. Members can borrow a drill, a ladder
or a sewing machine for up to two weeks, and they pay a fine of fifty cents for each day that it is
late. For many years the staff kept the records in a notebook behind the desk. This worked well
enough until the number of members grew, and nobody could say which tools were overdue without
reading every page. Last spring one of the volunteers offered to write a program to do the job.
"""
TEXT = f'''\
{PASSAGE}
The program is written in Python and uses only the standard library. Each loan has the name of the
member, the name of the tool, and the date on which it is due.

```python
from dataclasses import dataclass
from datetime import date, timedelta

LOAN_DAYS = 14
FINE_PER_DAY = 0.5


@dataclass
class Loan:
    member: str
    tool: str
    due: date

    def days_late(self, today: date) -> int:
        """Return the number of days that have passed since the due date."""
        return max(0, (today - self.due).days)


class Library:
    def __init__(self):
        self.loans = {{}}

    def lend(self, member: str, tool: str, today: date) -> Loan:
        if tool in self.loans:
            raise ValueError(f"{{tool}} is already on loan")
        loan = Loan(member, tool, today + timedelta(days=LOAN_DAYS))
        self.loans[tool] = loan
        return loan

    def give_back(self, tool: str, today: date) -> float:
        """Remove the loan and return the fine."""
        if tool not in self.loans:
            raise ValueError(f"{{tool}} is not on loan")
        loan = self.loans.pop(tool)
        return loan.days_late(today) * FINE_PER_DAY

    def overdue(self, today: date) -> list[Loan]:
        late = [loan for loan in self.loans.values() if loan.days_late(today) > 0]
        return sorted(late, key=lambda loan: loan.due)
```

The loans are stored in a dictionary, so it takes the same amount of time to look up a tool no
matter how many there are. The current date is passed to each method as an argument instead of being
read from the system clock, which makes the code much easier to test. If a member tries to borrow a
tool that someone else already has, the program raises an error and nothing is changed.

There are still a few things that it cannot do. It does not save the loans to a file, so they are
lost when the computer is turned off, and it does not know that the library is closed on Sundays.
The volunteer plans to add both of these features before the end of the year. In the meantime the
staff have asked for the first paragraph of this note to be printed again, word for word:

'''

TASK = "Write a Python function that merges two sorted lists into one, and explain how it works."
RAW_TASK = 'def merge(left: list[int], right: list[int]) -> list[int]:\n    """Merge two sorted'
