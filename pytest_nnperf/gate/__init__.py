"""The gate: a pure plan, the measuring that it asks for, and a pure judgement of what was measured."""
